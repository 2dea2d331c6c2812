"""The Cloud interface, on SkyPilot and the SSH entry that it writes for each machine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import trio

from meshpeer.market.outside import CENT
from meshpeer.peer.buyer.job.model import Outside
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.buyer.workloads.cloud import Folder, NoCapacity
from meshpeer.peer.cloud import launching, task
from meshpeer.peer.cloud.launcher import LAUNCHED, REFUSED
from meshpeer.protocol.errors import InputError, LinkLost, MeshError
from meshpeer.protocol.money import format_usdc, parse_usdc
from meshpeer.protocol.text import printable

UNAVAILABLE = b"ResourcesUnavailableError"
LAUNCH_LOG = "launch.log"
QUOTE_S, REMOVE_S, START_S, LIST_S, REMOVE_TRIES = 90, 600, 600, 1800, 3
SSH_FAILED, SOME_UNREAD = 255, (23, 24)
KEEPALIVE = "-o", "ServerAliveInterval=15", "-o", "ConnectTimeout=30", "-o", "BatchMode=yes"


def _lines(said: bytes) -> list[str]:
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", said.decode(errors="replace"))
    return re.sub(r"<sky-payload.*?</sky-payload>", "", text).strip().splitlines()  # which drive its spinners


def chosen_in(said: bytes) -> Outside | None:
    """From the last table that a launch has printed. Its SDK's `optimize` returns nothing."""
    rows = [re.split(r"\s{2,}", line.strip()) for line in _lines(said)]
    head = next((row for row in rows if row[-1] == "CHOSEN"), [])
    row = dict(zip(head, next((row for row in reversed(rows) if row[-1] == "\u2714"), []), strict=False))
    if not (
        row.keys() >= {"INFRA", "INSTANCE", "GPUS"} and re.fullmatch(r"\d+\.\d+", row.get("COST ($)", ""))
    ):
        return None
    cloud, _, region = row["INFRA"].removesuffix(")").partition(" (")
    instance, rate = row["INSTANCE"].strip("-") or None, parse_usdc(row["COST ($)"])
    return Outside(cloud=cloud, region=region or None, instance=instance, gpus=row["GPUS"], rate=rate)


def _note_choice(machine: Outside, said: bytes) -> None:
    """SkyPilot's limit on the price does not hold when it moves on to another region."""
    if chosen := chosen_in(said):
        if chosen.rate > machine.rate:
            raise NoCapacity(f"the cloud has none left at {format_usdc(machine.rate)} USD an hour")
        machine.cloud, machine.region = chosen.cloud, chosen.region
        machine.instance, machine.gpus = chosen.instance, chosen.gpus


def _gist(said: bytes) -> str:
    lines = _lines(said)
    if refusals := [line.removeprefix(REFUSED) for line in lines if line.startswith(REFUSED)]:
        return refusals[-1]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    return printable((errors or lines or ["it said nothing"])[-1].strip()[:400])


def _environment() -> dict[str, str]:
    return {**os.environ, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "PYTHONUNBUFFERED": "1"}


async def _run(command: Sequence[str], within_s: float) -> subprocess.CompletedProcess[bytes]:
    with trio.move_on_after(within_s):
        try:
            return await trio.run_process(
                command, capture_stdout=True, capture_stderr=True, check=False, env=_environment()
            )
        except OSError as error:
            raise MeshError(f"Cannot run {command[0]}: {error.strerror}.") from None
    raise LinkLost(f"{Path(command[0]).name} gave no answer in {within_s:.0f} s.")


async def _stream(command: Sequence[str], on_output: Callable[[bytes], None]) -> int:
    try:
        process = await trio.lowlevel.open_process(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_environment(),
        )
    except OSError as error:
        raise MeshError(f"Cannot run {command[0]}: {error.strerror}.") from None
    assert process.stdout
    try:
        async with process.stdout:
            async for data in process.stdout:
                on_output(bytes(data))
        return await process.wait()
    finally:
        process.kill()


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

    async def quote(self, spec: JobSpec, most_rate: int) -> Outside:
        if "any_of" not in (resources := task.resources(spec, most_rate)):
            raise MeshError("SkyPilot has no name for such a GPU")
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump({"resources": resources}, file)
            file.flush()
            done = await _run([launching.python_of(self._sky()), str(launching.LAUNCHER), file.name], QUOTE_S)
        machine = chosen_in(said := done.stdout + done.stderr)
        if REFUSED.encode() in said:
            raise MeshError(_gist(said))
        if machine and machine.rate <= most_rate and not done.returncode:
            return machine
        if (machine and machine.rate > most_rate) or UNAVAILABLE in said:
            raise MeshError(
                f"SkyPilot has no such GPU for {format_usdc(most_rate // CENT * CENT)} USD an hour or less"
            )
        raise MeshError(f"SkyPilot gave no price: {_gist(said)}")

    async def launch(self, machine: Outside, spec: JobSpec, job: str, work: Path, until_ms: int) -> None:
        aliases = task.secret_names(spec)
        described = {
            "resources": task.resources(spec, machine.rate + CENT // 2),
            "workdir": str(work),
            "secrets": dict.fromkeys(aliases),
            "run": task.script(spec, job, until_ms),
        }
        (file := work.with_name("task.json")).write_text(json.dumps(described))
        (ignores := work / ".skyignore").unlink(missing_ok=True)
        ignores.touch()  # or it would apply .gitignore again, and not .meshignore
        secrets = {alias: spec.secrets[name] for alias, name in aliases.items()}
        python = launching.python_of(self._sky())
        await launching.start(
            python, file, machine.name, work.with_name(LAUNCH_LOG), _environment() | secrets
        )

    async def until_launched(self, machine: Outside, work: Path) -> None:
        launchers = await trio.to_thread.run_sync(launching.find, machine.name)
        log, said, running = work.with_name(LAUNCH_LOG), b"", True
        if not log.exists():
            raise NoCapacity("the agent restarted before it had asked for the machine")
        while running:
            await trio.sleep(launching.POLL_S)
            running = any(map(launching.is_running, launchers))
            if log.stat().st_size > len(said):
                said = log.read_bytes()
                _note_choice(machine, said)
        if LAUNCHED.encode() not in said:
            failure = NoCapacity if UNAVAILABLE in said else MeshError
            raise failure(f"SkyPilot could not start the machine: {_gist(said)}")
        await self._listed("status", machine.name)  # which writes the machine's SSH entry

    def _ssh(self, machine: Outside) -> list[str]:
        return ["ssh", "-F", os.path.expanduser(f"~/.sky/generated/ssh/{machine.name}"), *KEEPALIVE]

    async def _there(self, machine: Outside, script: str, within_s: float = QUOTE_S) -> bytes:
        command = f"mkdir -p {task.FOLDER} && cd {task.FOLDER} && {script}"
        done = await _run([*self._ssh(machine), machine.name, command], within_s)
        if done.returncode:
            raise LinkLost(_gist(done.stderr))
        return done.stdout

    async def follow(self, machine: Outside, stream: int, offset: int, emit: Callable[[bytes], None]) -> None:
        started = f"timeout {START_S} sh -c 'until [ -s {task.FOLDER}/pid ]; do sleep 0.2; done'"
        script = (
            f'{started} && cd {task.FOLDER} && tail -c +{offset + 1} -f -s 0.2 --pid="$(cat pid)" {stream}'
        )
        code = await _stream([*self._ssh(machine), machine.name, script], emit)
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

    async def extend(self, machine: Outside, until_ms: int) -> None:
        await self._there(machine, task.extension(until_ms))

    async def fetch(self, machine: Outside, folder: Folder, into: Path) -> str | None:
        into.mkdir(parents=True, exist_ok=True)
        command = ["rsync", "-rlp", "--partial", "-e", shlex.join(self._ssh(machine))]
        if folder == "work":
            await self._there(machine, task.list_changes(), LIST_S)
            command += ["--from0", f"--files-from=:{task.FOLDER}/{task.CHANGED}"]
        command += [f"{machine.name}:{task.FOLDER}/{folder}/", f"{into}/"]
        if (done := await _run(command, 24 * 3600)).returncode not in (0, *SOME_UNREAD):
            raise LinkLost(_gist(done.stderr))
        return _gist(done.stderr) if done.returncode else None

    async def _listed(self, *words: str) -> list[dict[str, str]]:
        done = await _run([self._sky(), *words, "--output", "json"], QUOTE_S)
        if done.returncode or not (found := re.search(rb"(?ms)^\[(\]|$.*^\])", done.stdout)):
            raise LinkLost(_gist(done.stdout + done.stderr))
        return list(json.loads(found[0]))

    async def exists(self, machine: Outside) -> bool:
        return any(
            each["name"] == machine.name for each in await self._listed("status", "--refresh", machine.name)
        )

    async def remove(self, machine: Outside) -> None:
        """Stop its launch, and take it down. `sky down` exits 0 even if it fails."""
        await launching.stop(machine.name)
        for _ in range(REMOVE_TRIES):
            done = await _run([self._sky(), "down", "--yes", machine.name], REMOVE_S)
            if not await self.exists(machine):
                return
        raise MeshError(_gist(done.stdout + done.stderr))
