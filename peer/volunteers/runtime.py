"""Jobs that browsers run. A lease holds a place in the pool, and each task goes to whoever is free."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.team import Worker
from meshpeer.peer.bell import Bell
from meshpeer.peer.settings import VolunteerSettings
from meshpeer.peer.volunteers.pool import WAIT_S, Pool, prover_in
from meshpeer.peer.volunteers.tab import Tab, TaskFailed
from meshpeer.peer.volunteers.work import Arrays, Work, agree, load, save
from meshpeer.peer.world import (
    Enclosing,
    Exit,
    Guest,
    Running,
    Runtime,
    RuntimeName,
    Task,
    World,
    monotonic_ms,
)
from meshpeer.protocol import limits
from meshpeer.protocol.browser_tasks import TASK_S, Order, read_order
from meshpeer.protocol.errors import InputError, LinkLost, MeshError, Refused
from meshpeer.protocol.log_frames import STDERR, STDOUT
from meshpeer.protocol.messages import Terminal
from meshpeer.protocol.records import Machine

DISK_BYTES = 10 * limits.GIB
FIRST_CHECKS = 3  # of a newcomer's tasks, all of which are run twice
MOST_LOST = 5  # a kernel can reset every GPU that it meets
BAD_TASK, FAILED = 2, 1


class Result(NamedTuple):
    tab: Tab
    arrays: Arrays
    took_ms: int


class BrowserRuntime(Runtime):
    name: RuntimeName = "browser"
    internet = outlives = False
    enclosure: Enclosing | None = None

    def __init__(self, world: World, pool: Pool, settings: VolunteerSettings, price: int) -> None:
        self.world, self.pool, self.settings, self.price = world, pool, settings, price

    def share(self, machine: Machine, gpus: int) -> Machine:
        return Machine(cpus=0, ram_bytes=0, disk_bytes=DISK_BYTES)  # nobody knows a volunteer's region

    def disk_bytes(self, gpus: int) -> int:
        return DISK_BYTES

    async def pull(
        self, image: str | None, login: str | None, progress: Callable[[int, int], None], lease: str = ""
    ) -> str:
        raise MeshError("a browser runs no containers")

    async def adopt(self, folders: Mapping[str, Path]) -> dict[str, tuple[list[str], Running]]:
        return {}

    async def tidy(self) -> None:
        """It keeps no cache."""

    async def start(self, task: Task) -> Running:
        return BrowserJob(self, task)

    @asynccontextmanager
    async def workers(self, gpus: Sequence[Gpu], backend: str) -> AsyncIterator[Sequence[Worker]]:
        async with self.pool.lend() as tab:
            yield [prover_in(tab)]


class BrowserJob(Running):
    """Only its longest try is billed: not a wait for a volunteer, a second try, or a check."""

    def __init__(self, runtime: BrowserRuntime, task: Task) -> None:
        self.wire = None
        self._runtime, self._pool, self._task = runtime, runtime.pool, task
        self._began_ms, self._longest_ms = monotonic_ms(), 0
        self._trying_ms: int | None = None
        self._ended_ms: int | None = None
        self._frozen, self._thawed, self._running = False, Bell(), trio.CancelScope()

    @property
    def unseen_ms(self) -> int:
        now_ms = self._ended_ms or monotonic_ms()
        return now_ms - self._began_ms - max(self._longest_ms, now_ms - (self._trying_ms or now_ms))

    def signal(self, what: Literal["freeze", "thaw", "stop", "kill"]) -> None:
        self._frozen = what == "freeze"
        self._thawed.ring()
        if what in ("stop", "kill"):
            self._running.cancel()

    async def connect(self, port: int) -> trio.abc.HalfCloseableStream:
        raise Refused("a browser's task has no port")

    async def enter(self, command: Sequence[str], terminal: Terminal | None) -> Guest:
        raise Refused("a browser runs no commands")

    async def wait(self, emit: Callable[[int, bytes], None]) -> Exit:
        try:
            with self._running:
                emit(STDOUT, (await self._run(read_order(self._task.command))).encode())
                return Exit(0)
            return Exit(143)
        except (InputError, TaskFailed) as error:
            emit(STDERR, f"meshpeer: {error}\n".encode(errors="replace"))
            return Exit(BAD_TASK if isinstance(error, InputError) else FAILED)
        except (MeshError, OSError) as error:
            return Exit(137, "host_stopped", str(error))
        finally:
            self._ended_ms = monotonic_ms()

    async def _run(self, order: Order) -> str:
        runtime, accounts, folder = self._runtime, self._pool.accounts, self._task.folder
        work = await runtime.world.compute(partial(load, order, folder / "work"))
        result, upheld = await self._first_result(work), list[Tab]()
        chance = int.from_bytes(runtime.world.clock.random(2)) * 100 // 2**16
        if accounts.of(result.tab.key).checks < FIRST_CHECKS or chance < runtime.settings.check_percent:
            result, upheld = await self._checked(work, result)
        said: str = await runtime.world.compute(partial(save, order, result.arrays, folder))
        billed_ms = min(result.took_ms, self._longest_ms)
        accounts.earn(result.tab.key, runtime.price, billed_ms, runtime.settings.share_percent)
        for tab in upheld:
            accounts.uphold(tab.key)
        for tab in {result.tab, *upheld}:
            await self._pool.report(tab)
        return said

    async def _try(self, work: Work, but: list[str], *, billed: bool) -> Result:
        """On one whose key is not in `but`. If the task fails there, that key is added."""
        await self._thawed.until(lambda: not self._frozen)
        async with self._pool.lend(work.blobs[0].name, but, 2 * TASK_S if but else WAIT_S) as tab:
            began_ms = monotonic_ms()
            self._trying_ms = began_ms if billed else None
            try:
                return Result(tab, await tab.run(work), monotonic_ms() - began_ms)
            except TaskFailed:
                but.append(tab.key)
                raise
            finally:
                self._longest_ms = max(self._longest_ms, monotonic_ms() - (self._trying_ms or monotonic_ms()))
                self._trying_ms = None

    async def _first_result(self, work: Work) -> Result:
        failed: list[str] = []
        for _ in range(MOST_LOST):
            try:
                return await self._try(work, failed, billed=True)
            except LinkLost:
                continue
            except TaskFailed:  # which one volunteer could say of any task
                if len(failed) > 1 or not self._pool.has_other(failed):
                    raise
        raise TaskFailed(f"{MOST_LOST} volunteers were lost while they ran it")

    async def _another_result(self, work: Work, earlier: Sequence[Result]) -> Result | None:
        keys = [each.tab.key for each in earlier]
        for _ in range(MOST_LOST):
            try:
                return await self._try(work, keys, billed=False)
            except (LinkLost, TaskFailed):
                continue
            except Refused:
                break
        return None

    async def _checked(self, work: Work, first: Result) -> tuple[Result, list[Tab]]:
        """The result to use, and those who agree on it. With nobody to ask, the first stands."""
        compute, results = self._runtime.world.compute, [first]
        while len(results) < 3 and (latest := await self._another_result(work, results)):
            for earlier in results:
                if await compute(partial(agree, earlier.arrays, latest.arrays)):
                    for other in (each for each in results if each is not earlier):
                        if not await compute(partial(agree, other.arrays, latest.arrays)):
                            self._pool.drop(other.tab.key)
                    return earlier, [earlier.tab, latest.tab]
            results.append(latest)
        if len(results) > 1:
            raise TaskFailed(
                f"{len(results)} volunteers gave {len(results)} results. Is the task deterministic?"
            )
        return first, []
