"""Jobs as plain processes. Nothing confines them, so they are for buyers on the allow list alone."""

import fcntl
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import trio

from meshpeer.gpu.backend import visibility
from meshpeer.peer.bell import race
from meshpeer.peer.world import Exit, Running, Task
from meshpeer.protocol import limits
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.log_frames import STDERR, STDOUT

KEEPER = Path(__file__).with_name("keeper.py")
IDLE_KEEPERS = 4
READ_BYTES = 256 * 1024

_LETTERS = {"freeze": b"F", "thaw": b"T", "stop": b"S", "kill": b"K"}


def default_path() -> str:
    """With our own interpreter first, `python` is always there."""
    return f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"


class Keeper:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", str(KEEPER)],
                stdin=theirs.fileno(),
                env={},
                cwd="/",
                start_new_session=True,
            )
        self.socket.setblocking(False)

    async def send(self, request: bytes, pipes: list[int]) -> None:
        unsent = memoryview(b"R" + len(request).to_bytes(4) + request)
        unsent = unsent[socket.send_fds(self.socket, [unsent], pipes) :]
        while unsent:
            await trio.lowlevel.wait_writable(self.socket)
            unsent = unsent[self.socket.send(unsent) :]

    async def answer(self) -> int:
        await trio.lowlevel.wait_readable(self.socket)
        with suppress(OSError):
            if answer := self.socket.recv(1):
                return answer[0]
        raise MeshError("the process that watched the job was killed")

    async def dismiss(self) -> None:
        """Returns once the keeper has killed whatever it ran."""
        self.socket.close()
        with trio.CancelScope(shield=True, relative_deadline=10):
            await trio.to_thread.run_sync(self.process.wait, abandon_on_cancel=True)


class ProcessRuntime:
    name: Literal["process", "container"] = "process"
    internet = True
    outlives = False

    def __init__(self, path: str | None = None) -> None:
        self._path = path or default_path()
        self._idle = [Keeper()]  # starting one takes longer than all the rest of a short job

    def disk_bytes(self, gpus: int) -> int:
        return limits.FOLDER_BYTES

    async def pull(self, image: str | None, login: str | None, progress: Callable[[int, int], None]) -> str:
        raise MeshError("it runs no containers")

    async def adopt(self, folders: Mapping[str, Path]) -> dict[str, tuple[list[str], Running]]:
        return {}

    async def tidy(self) -> None:
        """It keeps no cache."""

    async def start(self, task: Task) -> "Process":
        env = {
            "PATH": self._path,
            "HOME": str(task.folder),
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            **task.env,
            **visibility(task.gpus),
            "MESH_OUTPUT": str(task.folder / "output"),
            "MESH_CHECKPOINT": str(task.folder / "checkpoint"),
        }
        for dead in [keeper for keeper in self._idle if keeper.process.poll() is not None]:
            self._idle.remove(dead)
            dead.socket.close()
        try:
            job = Process(self, self._idle.pop() if self._idle else Keeper())
            await job.launch(pickle.dumps((list(task.command), env, str(task.folder / "work"))))
        except OSError as error:
            raise MeshError(f"the host cannot start a process: {error.strerror}") from None
        return job

    async def take_back(self, keeper: Keeper) -> None:
        if len(self._idle) < IDLE_KEEPERS:
            self._idle.append(keeper)
        else:
            await keeper.dismiss()

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().dismiss()


class Process:
    def __init__(self, runtime: ProcessRuntime, keeper: Keeper) -> None:
        self._runtime = runtime
        self._keeper = keeper
        self._pipes: dict[int, int] = {}
        self._ended = False

    async def launch(self, request: bytes) -> None:
        theirs = []
        try:
            for stream in (STDOUT, STDERR):
                self._pipes[stream], write_end = os.pipe()
                theirs.append(write_end)
                os.set_blocking(self._pipes[stream], False)
                with suppress(OSError, AttributeError):  # a torrent then comes in fewer pieces; Linux only
                    fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, READ_BYTES)
            await self._keeper.send(request, theirs)
            await self._keeper.answer()
        except BaseException:
            await self._finish()
            raise
        finally:
            for write_end in theirs:
                os.close(write_end)

    def signal(self, what: Literal["freeze", "thaw", "stop", "kill"]) -> None:
        if not self._ended:
            with suppress(OSError):  # `wait` reports a dead keeper
                self._keeper.socket.send(_LETTERS[what])

    async def wait(self, emit: Callable[[int, bytes], None]) -> Exit:
        code = 0

        async def exited() -> None:
            nonlocal code
            code = await self._keeper.answer()
            self._ended = True

        try:
            await race(exited, *(partial(_pump, stream, pipe, emit) for stream, pipe in self._pipes.items()))
            for stream, pipe in self._pipes.items():  # every writer is dead, so the rest is all there
                with suppress(BlockingIOError):
                    while data := os.read(pipe, READ_BYTES):
                        emit(stream, data)
        finally:
            await self._finish()
        return Exit(code)

    async def _finish(self) -> None:
        reusable, self._ended = self._ended, True
        for pipe in self._pipes.values():
            os.close(pipe)
        await (self._runtime.take_back(self._keeper) if reusable else self._keeper.dismiss())


async def _pump(stream: int, pipe: int, emit: Callable[[int, bytes], None]) -> None:
    while True:
        await trio.lowlevel.wait_readable(pipe)
        if not (data := os.read(pipe, READ_BYTES)):
            await trio.sleep_forever()  # a job may close its output long before it ends
        emit(stream, data)
