"""The Cloud interface, on SkyPilot's command and the SSH entry that it writes for each machine."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import trio
import yaml

from meshpeer.peer.buyer.jobs import Outside
from meshpeer.peer.buyer.spec import JobSpec
from meshpeer.peer.skypilot import task
from meshpeer.protocol.errors import InputError, LinkLost, MeshError
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.text import printable

ASK = Path(__file__).with_name("ask.py")
QUOTE_S, LAUNCH_S, REMOVE_S, START_S = 90, 3600, 600, 600
SSH_FAILED = 255
KEEPALIVE = "-o", "ServerAliveInterval=15", "-o", "ConnectTimeout=30", "-o", "BatchMode=yes"


def _gist(said: bytes) -> str:
    lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", said.decode(errors="replace")).strip().splitlines()
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    return printable((errors or lines or ["it said nothing"])[-1].strip()[:400])


async def _run(
    command: Sequence[str], within_s: float, stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    with trio.move_on_after(within_s):
        try:
            return await trio.run_process(
                command,
                stdin=stdin,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                env={**os.environ, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1", **(env or {})},
            )
        except OSError as error:
            raise MeshError(f"Cannot run {command[0]}: {error.strerror}.") from None
    raise MeshError(f"SkyPilot gave no answer in {within_s:.0f} s.")


class SkyPilot:
    def require(self) -> None:
        self._sky()

    def _sky(self) -> str:
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.expanduser("~/.local/bin")])
        if found := shutil.which("sky", path=path):
            return found
        raise InputError(
            "--fallback needs SkyPilot. Run `pipx install 'skypilot[aws]'` for your clouds, and `sky check`."
        )

    async def _ask(self, *words: str, stdin: bytes = b"") -> Outside:
        python = Path(self._sky()).resolve().with_name("python")
        done = await _run([str(python), "-I", str(ASK), *words], QUOTE_S, stdin)
        if done.returncode:
            raise MeshError(_gist(done.stderr))
        return Outside.model_validate_json(done.stdout)

    async def quote(self, spec: JobSpec, most_rate: int) -> Outside:
        none = f"SkyPilot has nothing for {format_usdc(most_rate)} USD an hour or less"
        if "any_of" not in (resources := task.resources(spec, most_rate)):
            raise MeshError("SkyPilot has no name for such a GPU")
        try:
            machine = await self._ask("quote", stdin=json.dumps({"resources": resources}).encode())
        except MeshError as error:
            raise MeshError(f"{none} ({error!s:.200})") from None
        if machine.rate > most_rate:
            raise MeshError(none)
        return machine

    async def launch(self, machine: Outside, spec: JobSpec, job: str, work: Path, until_ms: int) -> Outside:
        aliases = task.secret_names(spec)
        described = {
            "resources": task.resources(spec, machine.rate + 1),
            "workdir": str(work),
            "secrets": dict.fromkeys(aliases),
            "run": task.script(spec, job, until_ms),
        }
        (file := work.with_name("task.yaml")).write_text(yaml.safe_dump(described))
        (ignores := work / ".skyignore").unlink(missing_ok=True)
        ignores.touch()  # or it would apply .gitignore again, and not .meshignore
        options = ["--yes", "--detach-run", "--down", "--idle-minutes-to-autostop", "1", "--wait-for", "jobs"]
        options += [word for alias in aliases for word in ("--secret", alias)]
        secrets = {alias: spec.secrets[name] for alias, name in aliases.items()}
        done = await _run(
            [self._sky(), "launch", "-c", machine.name, *options, str(file)], LAUNCH_S, env=secrets
        )
        if done.returncode:
            raise MeshError(f"SkyPilot could not start the machine: {_gist(done.stdout + done.stderr)}")
        got = await self._ask("describe", machine.name)
        return got.model_copy(update={"name": machine.name, "started_ms": machine.started_ms})

    def _ssh(self, machine: Outside) -> list[str]:
        return ["ssh", "-F", os.path.expanduser(f"~/.sky/generated/ssh/{machine.name}"), *KEEPALIVE]

    async def _there(self, machine: Outside, script: str) -> bytes:
        done = await _run([*self._ssh(machine), machine.name, f"cd {task.FOLDER} && {script}"], QUOTE_S)
        if done.returncode:
            raise LinkLost(_gist(done.stderr))
        return done.stdout

    async def follow(self, machine: Outside, stream: int, offset: int, emit: Callable[[bytes], None]) -> None:
        started = f"timeout {START_S} sh -c 'until [ -s {task.FOLDER}/pid ]; do sleep 0.2; done'"
        script = (
            f'{started} && cd {task.FOLDER} && tail -c +{offset + 1} -f -s 0.2 --pid="$(cat pid)" {stream}'
        )
        process = await trio.lowlevel.open_process(
            [*self._ssh(machine), machine.name, script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert process.stdout
        try:
            async with process.stdout:
                async for data in process.stdout:
                    emit(bytes(data))
            code = await process.wait()
        finally:
            process.kill()
        if code == SSH_FAILED:
            raise LinkLost("ssh failed")
        if code:
            raise MeshError("SkyPilot made the machine, and did not start the job on it.")

    async def ending(self, machine: Outside) -> tuple[int, str]:
        said = await self._there(machine, "{ cat ended || true; }")
        if not (found := re.search(rb"(\d+) (timeout|budget|)\n$", said)):
            raise MeshError("The job was killed on its machine, with no exit code.")
        return int(found[1]) % 256, found[2].decode()

    async def stop(self, machine: Outside) -> None:
        await self._there(machine, 'kill "$(cat job)"')

    async def fetch(self, machine: Outside, into: Path) -> None:
        into.mkdir(parents=True, exist_ok=True)
        source = f"{machine.name}:{task.FOLDER}/output/"
        command = ["rsync", "-rlE", "--partial", "-e", shlex.join(self._ssh(machine)), source, f"{into}/"]
        if (done := await _run(command, 24 * 3600)).returncode:
            raise LinkLost(_gist(done.stderr))

    async def remove(self, machine: Outside) -> None:
        if (done := await _run([self._sky(), "down", "--yes", machine.name], REMOVE_S)).returncode:
            raise MeshError(_gist(done.stdout + done.stderr))
