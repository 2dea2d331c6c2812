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
from meshpeer.peer.processes import is_running
from meshpeer.protocol.errors import InputError, LinkLost, MeshError
from meshpeer.protocol.money import format_usdc, parse_usdc
from meshpeer.protocol.text import printable

UNAVAILABLE = b"ResourcesUnavailableError"
LAUNCH_LOG = "launch.log"
QUOTE_S = 90
REMOVE_S = 600
START_S = 600
LIST_S = 1800
REMOVE_TRIES = 3
SSH_FAILED = 255
RSYNC_PARTIAL = 23, 24  # rsync's exit codes when it could not read some of the files
KEEPALIVE = "-o", "ServerAliveInterval=15", "-o", "ConnectTimeout=30", "-o", "BatchMode=yes"


def _lines(output: bytes) -> list[str]:
    """Split SkyPilot's output into lines, without the colours and the tags that drive its spinners."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output.decode(errors="replace"))
    return re.sub(r"<sky-payload.*?</sky-payload>", "", text).strip().splitlines()


def chosen_in(output: bytes) -> Outside | None:
    """Read the chosen machine from the last table that a launch printed.

    We parse the table because `optimize` in SkyPilot's SDK returns nothing.
    """
    rows = [re.split(r"\s{2,}", line.strip()) for line in _lines(output)]
    head = next((row for row in rows if row[-1] == "CHOSEN"), [])
    ticked = next((row for row in reversed(rows) if row[-1] == "\u2714"), [])
    row = dict(zip(head, ticked, strict=False))
    has_columns = row.keys() >= {"INFRA", "INSTANCE", "GPUS"}
    if not has_columns or not re.fullmatch(r"\d+\.\d+", row.get("COST ($)", "")):
        return None
    cloud, _, region = row["INFRA"].removesuffix(")").partition(" (")
    instance = row["INSTANCE"].strip("-") or None
    rate = parse_usdc(row["COST ($)"])
    return Outside(cloud=cloud, region=region or None, instance=instance, gpus=row["GPUS"], rate=rate)


def _record_choice(machine: Outside, output: bytes) -> None:
    """Record the machine that the launch chose, and raise NoCapacity if it costs more than was quoted.

    SkyPilot's own price limit does not hold when it moves on to another region.
    """
    if chosen := chosen_in(output):
        if chosen.rate > machine.rate:
            raise NoCapacity(f"the cloud has none left at {format_usdc(machine.rate)} USD an hour")
        machine.cloud = chosen.cloud
        machine.region = chosen.region
        machine.instance = chosen.instance
        machine.gpus = chosen.gpus


def _error_line(output: bytes) -> str:
    """Pick the line that best explains a failure: our refusal, else the last error, else the last line."""
    lines = _lines(output)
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
        resources = task.resources(spec, most_rate)
        if "any_of" not in resources:
            raise MeshError("SkyPilot has no name for such a GPU")
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump({"resources": resources}, file)
            file.flush()
            done = await _run([launching.python_of(self._sky()), str(launching.LAUNCHER), file.name], QUOTE_S)
        output = done.stdout + done.stderr
        machine = chosen_in(output)
        if REFUSED.encode() in output:
            raise MeshError(_error_line(output))
        if machine and machine.rate <= most_rate and not done.returncode:
            return machine
        if (machine and machine.rate > most_rate) or UNAVAILABLE in output:
            raise MeshError(
                f"SkyPilot has no such GPU for {format_usdc(most_rate // CENT * CENT)} USD an hour or less"
            )
        raise MeshError(f"SkyPilot gave no price: {_error_line(output)}")

    async def launch(self, machine: Outside, spec: JobSpec, job: str, work: Path, until_ms: int) -> None:
        aliases = task.secret_names(spec)
        described = {
            "resources": task.resources(spec, machine.rate + CENT // 2),
            "workdir": str(work),
            "secrets": dict.fromkeys(aliases),
            "run": task.script(spec, job, until_ms),
        }
        file = work.with_name("task.json")
        file.write_text(json.dumps(described))
        # Without this empty file, SkyPilot would apply .gitignore again, and it does not know .meshignore.
        ignores = work / ".skyignore"
        ignores.unlink(missing_ok=True)
        ignores.touch()
        secrets = {alias: spec.secrets[name] for alias, name in aliases.items()}
        python = launching.python_of(self._sky())
        await launching.start(
            python, file, machine.name, work.with_name(LAUNCH_LOG), _environment() | secrets
        )

    async def until_launched(self, machine: Outside, work: Path) -> None:
        launchers = await trio.to_thread.run_sync(launching.find, machine.name)
        log = work.with_name(LAUNCH_LOG)
        if not log.exists():
            raise NoCapacity("the agent restarted before it had asked for the machine")
        output = b""
        running = True
        while running:
            await trio.sleep(launching.POLL_S)
            running = any(map(is_running, launchers))
            if log.stat().st_size > len(output):
                output = log.read_bytes()
                _record_choice(machine, output)
        if LAUNCHED.encode() not in output:
            failure = NoCapacity if UNAVAILABLE in output else MeshError
            raise failure(f"SkyPilot could not start the machine: {_error_line(output)}")
        await self._sky_json("status", machine.name)  # this command writes the machine's SSH entry

    def _ssh(self, machine: Outside) -> list[str]:
        return ["ssh", "-F", os.path.expanduser(f"~/.sky/generated/ssh/{machine.name}"), *KEEPALIVE]

    async def _run_remotely(self, machine: Outside, script: str, within_s: float = QUOTE_S) -> bytes:
        command = f"mkdir -p {task.FOLDER} && cd {task.FOLDER} && {script}"
        done = await _run([*self._ssh(machine), machine.name, command], within_s)
        if done.returncode:
            raise LinkLost(_error_line(done.stderr))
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
        output = await self._run_remotely(machine, "{ cat ended || true; }")
        found = re.search(rb"(\d+) (timeout|budget|)\n$", output)
        if not found:
            raise MeshError("The job was killed on its machine, with no exit code.")
        return int(found[1]) % 256, found[2].decode()

    async def stop(self, machine: Outside) -> None:
        await self._run_remotely(machine, 'kill "$(cat job)"')

    async def extend(self, machine: Outside, until_ms: int) -> None:
        await self._run_remotely(machine, task.extension(until_ms))

    async def fetch(self, machine: Outside, folder: Folder, into: Path) -> str | None:
        into.mkdir(parents=True, exist_ok=True)
        command = ["rsync", "-rlp", "--partial", "-e", shlex.join(self._ssh(machine))]
        if folder == "work":
            await self._run_remotely(machine, task.list_changes(), LIST_S)
            command += ["--from0", f"--files-from=:{task.FOLDER}/{task.CHANGED}"]
        command += [f"{machine.name}:{task.FOLDER}/{folder}/", f"{into}/"]
        done = await _run(command, 24 * 3600)
        if done.returncode not in (0, *RSYNC_PARTIAL):
            raise LinkLost(_error_line(done.stderr))
        return _error_line(done.stderr) if done.returncode else None

    async def _sky_json(self, *words: str) -> list[dict[str, str]]:
        done = await _run([self._sky(), *words, "--output", "json"], QUOTE_S)
        found = None if done.returncode else re.search(rb"(?ms)^\[(\]|$.*^\])", done.stdout)
        if not found:
            raise LinkLost(_error_line(done.stdout + done.stderr))
        return list(json.loads(found[0]))

    async def exists(self, machine: Outside) -> bool:
        clusters = await self._sky_json("status", "--refresh", machine.name)
        return any(cluster["name"] == machine.name for cluster in clusters)

    async def remove(self, machine: Outside) -> None:
        """Stop the launch, take the machine down, and check it. `sky down` exits 0 even if it fails."""
        await launching.stop(machine.name)
        for _ in range(REMOVE_TRIES):
            done = await _run([self._sky(), "down", "--yes", machine.name], REMOVE_S)
            if not await self.exists(machine):
                return
        raise MeshError(_error_line(done.stdout + done.stderr))
