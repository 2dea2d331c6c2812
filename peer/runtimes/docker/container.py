"""One running container."""

import glob
import math
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import psutil
import trio

from meshpeer.peer.concurrency import race
from meshpeer.peer.interfaces.runtime import ExecSession, Exit, Running, TunDevice, Usage
from meshpeer.peer.processes import is_running
from meshpeer.peer.runtimes.docker.engine import CALL_S, Engine, EngineError, is_inside
from meshpeer.peer.runtimes.docker.exec import DockerExec
from meshpeer.peer.runtimes.docker.output import Follower, wait_for_copy
from meshpeer.peer.runtimes.docker.workdir import move_changes
from meshpeer.peer.runtimes.netns.namespace import NetworkNamespace, connect
from meshpeer.peer.transfer.store import SPARE_DISK_BYTES
from meshpeer.protocol.errors import MeshError, Refused
from meshpeer.protocol.messages import Terminal
from meshpeer.protocol.text import format_bytes

Signal = Literal["freeze", "thaw", "stop", "kill"]

MEASURE_EVERY_S = 1
ALONE_POLL_S = 0.05
SLOW_PING_S = 0.25
# A container's network namespace exists only once the container has started. So the command of a multi-host
# job first waits on this named pipe, until its TUN device is set up.
GATE = ".mesh-gate"
GATED = ["sh", "-c", f'read _ </mesh/home/{GATE}; exec "$@"', "meshpeer"]


def _resume_when_alone(first: psutil.Process) -> None:
    with suppress(psutil.Error):
        while any(map(is_running, first.children(recursive=True))):
            time.sleep(ALONE_POLL_S)
        first.resume()


def _is_nearly_full(path: str) -> bool:
    with suppress(FileNotFoundError):  # the container was removed meanwhile
        return shutil.disk_usage(path).free < 2 * SPARE_DISK_BYTES
    return False


class Container(Running):
    def __init__(
        self, engine: Engine, name: str, folder: Path, disk_bytes: int, nursery: trio.Nursery
    ) -> None:
        self.copier: subprocess.Popen[bytes] | None = None
        self.ended_unseen = False
        self.measure_at_end = False  # set for trials, which may fill the disk and end between measurements
        self.also_measured: Path | None = None  # the environment that it builds
        self.on_success: Callable[[], None] | None = None  # blocking; called before it is removed
        self.tun: TunDevice | None = None
        self._gate: int | None = None
        self._namespace: NetworkNamespace | None = None
        self._namespace_lock = trio.Lock()
        self._removed = False
        self._details: Any = None  # of the running container, from its first second on
        self._used_bytes: int | None = None
        self._engine = engine
        self.name = name
        self._folder = folder
        self._disk_bytes = disk_bytes
        self._quota = f"this lease has {format_bytes(disk_bytes)} of disk"
        self._nursery = nursery
        self._disk_problem: tuple[Literal["disk_full", "host_stopped"], str] | None = None
        self._send_signal, self._signals = trio.open_memory_channel[Signal](math.inf)

    def signal(self, what: Signal) -> None:
        self._send_signal.send_nowait(what)

    async def _open_namespace(self) -> NetworkNamespace:
        """Return the container's network namespace, and open it on first use."""
        async with self._namespace_lock:
            if self._namespace is None:
                found = await self._engine.call(lambda: self._engine.api.inspect_container(self.name))
                pid = found["State"]["Pid"]
                if not is_inside(pid, found["Id"]):
                    raise Refused("the job has ended, or its engine's processes cannot be seen")
                self._namespace = await NetworkNamespace.open(pid)
                if self._removed:
                    self._namespace.close()
            return self._namespace

    def close_gate(self) -> None:
        (self._folder / "home").mkdir(exist_ok=True)
        gate = self._folder / "home" / GATE
        gate.unlink(missing_ok=True)
        os.mkfifo(gate)
        self._gate = os.open(gate, os.O_RDWR)

    async def open_gate(self, address: str) -> None:
        assert self._gate is not None
        namespace = await self._open_namespace()
        self.tun = await namespace.open_tun(address)
        os.write(self._gate, b"\n")

    async def connect(self, port: int) -> trio.SocketStream:
        namespace = await self._open_namespace()
        return await connect(namespace.new_socket, port)

    async def exec(self, command: Sequence[str], terminal: Terminal | None) -> ExecSession:
        return await DockerExec.start(self._engine, self.name, command, terminal)

    async def wait(self, emit: Callable[[int, bytes], None]) -> Exit:
        details: Any = None

        async def ended() -> None:
            nonlocal details
            api = self._engine.api
            await self._engine.call(lambda: api.wait(self.name, timeout=None))
            if not (self.ended_unseen or await self._engine_outlived_job()):
                raise EngineError("Docker was stopped")
            await self._engine.call(lambda: wait_for_copy(self._folder / "stream"))
            details = await self._engine.call(lambda: api.inspect_container(self.name))

        try:
            with closing(Follower(self._folder / "stream", emit)) as output:
                await race(ended, output.follow, self._pass_signals, self._guard_disk)
                await output.catch_up()
        except (MeshError, OSError) as error:
            await self.remove()
            if isinstance(error, EngineError):
                return Exit(137, "host_stopped", "its container engine stopped or failed")
            raise MeshError(str(error)) from None
        try:
            ending = await self._explain(details)
            await move_changes(details, self._folder / "work")
            if self.on_success and ending == Exit(0):
                await self._engine.call(self.on_success)
            return ending
        finally:
            self._nursery.start_soon(self.remove)  # only now, since we have just read its writable layer

    async def _engine_outlived_job(self) -> bool:
        """An engine that stops sends its containers SIGTERM. Their exit codes then say nothing of the job."""
        began = trio.current_time()
        if not await self._engine.answers(CALL_S):
            return False
        if trio.current_time() - began < SLOW_PING_S:
            return True
        # systemd keeps the socket open during a restart. A new engine has no event of the old one's.
        wanted = {"container": self.name, "event": "die"}
        now_s = int(time.time())
        events = partial(self._engine.api.events, since=1, until=now_s + 1, filters=wanted, decode=True)
        return bool(await self._engine.call(lambda: list(events())))

    @property
    def usage(self) -> Usage:
        """Traffic is counted on the container's own interface, since the container began."""
        if self._details and is_inside(pid := self._details["State"]["Pid"], self._details["Id"]):
            with suppress(OSError):
                for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines():
                    name, _, counters = line.partition(":")
                    if name.strip() == "eth0":
                        received, sent = counters.split()[0], counters.split()[8]
                        return Usage(int(sent), int(received), self._used_bytes)
        return Usage(disk_bytes=self._used_bytes)

    async def _explain(self, details: Any) -> Exit:
        state, memory_bytes = details["State"], details["HostConfig"]["Memory"]
        code = state["ExitCode"] % 256
        if code and state["OOMKilled"]:
            return Exit(code, "out_of_memory", f"this lease has {format_bytes(memory_bytes)} of RAM")
        if code == 128 + signal.SIGXFSZ:
            return Exit(code, "disk_full", self._quota)
        if code > 128 and self.ended_unseen:
            return Exit(code, "host_stopped", "it was killed while the provider was down, as by a reboot")
        if (code or self.measure_at_end) and not self._disk_problem:
            await self._measure_disk(details)  # a write may have been refused since we last measured
        return Exit(code, *self._disk_problem) if self._disk_problem else Exit(code)

    async def remove(self) -> None:
        self._removed = True
        if self._namespace:
            self._namespace.close()
        if self._gate is not None:
            os.close(self._gate)
            self._gate = None
        with trio.CancelScope(shield=True, relative_deadline=30):
            if not await self._engine.remove_container(self.name):
                self._kill_without_engine()
        if self.copier:
            self.copier.kill()  # the engine never ends the stream of a container that did not start
            self.copier.wait()

    def _kill_without_engine(self) -> None:
        """With `live-restore`, a container would run on while its engine is down."""
        if self._details and is_inside(pid := self._details["State"]["Pid"], self._details["Id"]):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    async def _pass_signals(self) -> None:
        api, name = self._engine.api, self.name
        steps: dict[Signal, list[Callable[[], object]]] = {
            "freeze": [partial(api.pause, name)],
            # An earlier provider may have died while it held the first process.
            "thaw": [partial(api.unpause, name), partial(api.kill, name, "SIGCONT")],
            "stop": [partial(api.unpause, name), self._terminate_all],
            "kill": [partial(api.unpause, name), partial(api.kill, name, "SIGKILL")],
        }
        async for what in self._signals:
            for step in steps[what]:
                with suppress(EngineError):  # it was not paused, or has just ended
                    await self._engine.call(step)

    def _terminate_all(self) -> None:
        """Send SIGTERM to each of the job's processes, and give all of them the grace. Blocking.

        A container ends with its first process, and that ends with the job's command. So a shell that dies at
        once would take a trainer that is saving with it. The first process is held until all others are gone.
        """
        api = self._engine.api
        found = api.inspect_container(self.name)
        with suppress(psutil.Error):
            pid = found["State"]["Pid"]
            if is_inside(pid, found["Id"]):
                first = psutil.Process(pid)
                first.suspend()
                for process in first.children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.terminate()
                threading.Thread(target=_resume_when_alone, args=[first], daemon=True).start()
                return
        api.kill(self.name, "SIGTERM")  # where the engine's processes are out of our reach

    async def _guard_disk(self) -> None:
        """Kill the job once its folders and its writable layer are over the quota.

        Docker seldom has a quota for either, so we measure them, for at most a tenth of the time.
        """
        await trio.sleep(MEASURE_EVERY_S)
        details = self._details = await self._engine.call(
            lambda: self._engine.api.inspect_container(self.name)
        )
        while True:
            began = trio.current_time()
            await self._measure_disk(details)
            if self._disk_problem:
                break
            await trio.sleep(max(MEASURE_EVERY_S, 10 * (trio.current_time() - began)))
        self.signal("kill")
        await trio.sleep_forever()

    async def _measure_disk(self, details: Any) -> None:
        paths = [str(each) for each in (self._folder, self.also_measured) if each]
        if not details["HostConfig"]["ReadonlyRootfs"]:
            paths.append(details["GraphDriver"]["Data"]["UpperDir"])
            # Docker mounts these three files from elsewhere, and root in the container can write to them.
            paths += filter(None, map(details.get, ("HostsPath", "HostnamePath", "ResolvConfPath")))
        ours = (f"--exclude={glob.escape(str(self._folder))}/{name}" for name in ("copies", "fetch-*"))
        command = ["du", "-sxB1", *ours, *paths]
        env = {"LC_ALL": "C", "PATH": os.environ.get("PATH", os.defpath)}
        done = await trio.run_process(command, env=env, capture_stdout=True, capture_stderr=True, check=False)
        used_bytes = self._used_bytes = sum(
            int(line.partition(b"\t")[0]) for line in done.stdout.splitlines()
        )
        if used_bytes >= self._disk_bytes:
            self._disk_problem = "disk_full", self._quota
        elif b"Permission denied" in done.stderr:
            self._disk_problem = "disk_full", "the job made a folder unreadable, so its size is unknown"
        elif any(map(_is_nearly_full, paths)):  # du misses open, deleted files
            self._disk_problem = "host_stopped", "its disk has run out"
