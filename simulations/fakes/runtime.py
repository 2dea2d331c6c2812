"""Jobs in a corner of the shell's language, acted out on trio's clock.

`sh -c` takes commands joined by `;`: `echo WORDS [>&2]`, `sleep SECONDS`, `cp FROM TO` and `exit CODE`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from string import Template
from typing import Literal

import trio

from meshpeer.gpu.backend import visibility
from meshpeer.peer.bell import Bell
from meshpeer.peer.world import Exit, Running, Task
from meshpeer.protocol.log_frames import STDERR, STDOUT
from meshpeer.simulations.fakes.files import SimFiles

_KILLED = {"stop": 143, "kill": 137}


class SimJob:
    def __init__(self, task: Task, files: SimFiles) -> None:
        self.task = task
        self.worked_s = 0.0
        self.ended = False
        self._files = files
        self._frozen = False
        self._killed: int | None = None
        self._signalled = Bell()

    def signal(self, what: Literal["freeze", "thaw", "stop", "kill"]) -> None:
        self._frozen = what == "freeze"
        self._killed = self._killed or _KILLED.get(what)
        self._signalled.ring()

    async def _sleep(self, seconds: float) -> None:
        while seconds > 1e-9 and not self._killed:
            await self._signalled.until(lambda: not self._frozen)
            began = trio.current_time()
            try:
                with trio.move_on_after(0 if self._killed else seconds):
                    await self._signalled.wait()
            finally:
                self.worked_s += trio.current_time() - began
            seconds -= trio.current_time() - began

    async def wait(self, emit: Callable[[int, bytes], None]) -> Exit:
        return Exit(await self._act(emit))

    async def _act(self, emit: Callable[[int, bytes], None]) -> int:
        task, work = self.task, self.task.folder / "work"
        env = {**task.env, **visibility(task.gpus), "MESH_OUTPUT": str(task.folder / "output")}
        script = task.command[2] if list(task.command[:2]) == ["sh", "-c"] else " ".join(task.command)
        try:
            for line in Template(script).safe_substitute(env).split(";"):
                match line.split():
                    case ["echo", *words, ">&2"]:
                        emit(STDERR, f"{' '.join(words)}\n".encode())
                    case ["echo", *words]:
                        emit(STDOUT, f"{' '.join(words)}\n".encode())
                    case ["sleep", seconds]:
                        await self._sleep(float(seconds))
                    case ["cp", source, target]:
                        self._files.data[work / target] = self._files.data[work / source]
                    case ["exit", code]:
                        return int(code)
                    case _:
                        emit(STDERR, f"{line}: no such command\n".encode())
                        return 127
                if self._killed:
                    return self._killed
            return 0
        finally:
            self.ended = True


class SimRuntime:
    """As a container runtime it takes strangers, and any image."""

    internet = True
    outlives = False

    def __init__(self, files: SimFiles) -> None:
        self.name: Literal["process", "container"] = "process"
        self.jobs: list[SimJob] = []
        self._files = files

    def disk_bytes(self, gpus: int) -> int:
        return gpus * 10**9

    async def pull(self, image: str | None, login: str | None, progress: Callable[[int, int], None]) -> str:
        return image or "default"

    async def adopt(self, folders: Mapping[str, Path]) -> dict[str, tuple[list[str], Running]]:
        return {}

    async def tidy(self) -> None:
        """It keeps no cache."""

    async def start(self, task: Task) -> SimJob:
        await trio.lowlevel.checkpoint()
        self.jobs.append(job := SimJob(task, self._files))
        return job
