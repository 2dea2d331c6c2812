"""A job that has an environment. To the lease, its build and its command are one job, billed alike."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import trio

from meshpeer.peer.concurrency import Notifier, race
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.files import Files
from meshpeer.peer.interfaces.runtime import (
    BUILD_FOLDER,
    Environment,
    EnvironmentStore,
    ExecSession,
    Exit,
    Running,
    Runtime,
    Task,
    TunDevice,
    Usage,
)
from meshpeer.peer.provider.environments.cache import EnvironmentCache, Key
from meshpeer.protocol import limits
from meshpeer.protocol.environments import Recipe
from meshpeer.protocol.errors import Refused
from meshpeer.protocol.log_frames import PHASE, STDERR
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import Terminal

Emit = Callable[[int, bytes], None]
StartJob = Callable[[Task], Awaitable[Running]]
Signal = Literal["freeze", "thaw", "stop", "kill"]

STOPPED = Exit(143)


class Order(NamedTuple):
    """The environment that a lease asks for."""

    key: Key
    recipe: Recipe
    files: Manifest  # those that the build may read
    store: Path  # where their contents are


class Builds:
    """What all of a host's builds share."""

    nursery: trio.Nursery  # the provider's, once it runs

    def __init__(self, files: Files, cache: EnvironmentCache) -> None:
        self.files = files
        self.cache = cache
        self.builders: dict[Key, EnvironmentJob] = {}
        self.changed = Notifier()


class EnvironmentJob(Running):
    def __init__(
        self,
        builds: Builds,
        runtime: Runtime,
        store: EnvironmentStore,
        order: Order,
        task: Task,
        start_job: StartJob,
    ) -> None:
        self.tun: TunDevice | None = None
        self.is_frozen = False
        self._builds = builds
        self._runtime = runtime
        self._store = store
        self._order = order
        self._task = task
        self._start_job = start_job
        self._build: Running | None = None
        self._job: Running | None = None
        self._ending: Signal | None = None
        self._unseen_in_build_ms = 0

    @property
    def unseen_ms(self) -> int:
        current = self._job or self._build
        return self._unseen_in_build_ms + (current.unseen_ms if current else 0)

    @property
    def is_building(self) -> bool:
        return self._job is None

    @property
    def usage(self) -> Usage:
        current = self._job or self._build
        return current.usage if current else Usage()

    async def start_if_built(self) -> None:
        """Start the job now if the host has its environment. Otherwise `wait` builds that first."""
        if not self._store.takes_time_to_ready and (environment := await self._find()):
            await self._builds.cache.flush()  # or a restart could evict it from under the job
            await self._start(environment)

    async def _find(self) -> Environment | None:
        folder = self._builds.cache.take(self._order.key, self._task.lease)
        if folder is None:
            return None
        environment = Environment(folder, self._order.recipe, is_built=True)
        if await self._store.make_ready(self._task, environment):
            return environment
        self._builds.cache.mark_unusable(folder)
        return None

    async def _start(self, environment: Environment) -> None:
        self._job = await self._start_job(self._task._replace(environment=environment))
        self.tun = self._job.tun
        self._repeat_signal(self._job)

    def _repeat_signal(self, started: Running) -> None:
        if self._ending or self.is_frozen:
            started.signal(self._ending or "freeze")

    def signal(self, what: Signal) -> None:
        self.is_frozen = what == "freeze"
        if what in ("stop", "kill"):
            self._ending = what
        if current := self._job or self._build:
            current.signal(what)
        self._builds.changed.notify_all()

    def _require_job(self) -> Running:
        if self._job is None:
            raise Refused("the job's environment is still being built")
        return self._job

    async def connect(self, port: int) -> trio.abc.HalfCloseableStream:
        return await self._require_job().connect(port)

    async def exec(self, command: Sequence[str], terminal: Terminal | None) -> ExecSession:
        return await self._require_job().exec(command, terminal)

    async def remove(self) -> None:
        if current := self._job or self._build:
            await current.remove()

    async def wait(self, emit: Emit) -> Exit:
        if self._job:
            emit(PHASE, b"reused")
            return await self._job.wait(emit)
        emit(PHASE, b"building")
        result = await self._obtain(emit)
        if isinstance(result, Exit):
            return result
        if self._ending:
            return STOPPED
        await self._start(result)
        emit(PHASE, b"built")  # only now, so that a restart never takes the build for the job
        return await self._require_job().wait(emit)

    async def _obtain(self, emit: Emit) -> Environment | Exit:
        """Build the environment, unless another lease of this buyer does. Returns an Exit if that fails."""
        builds, key = self._builds, self._order.key

        def may_go_on() -> bool:
            return bool(self._ending) or key not in builds.builders or builds.builders[key].is_frozen

        if not may_go_on():
            emit(STDERR, b"meshpeer: waiting for another of your jobs, which is building this environment\n")
        await builds.changed.until(may_go_on)
        if self._ending:
            return STOPPED
        builds.builders[key] = self
        try:
            if found := await self._find():
                emit(STDERR, b"meshpeer: using the host's copy of the environment\n")
                return found
            return await self._build_anew(emit)
        finally:
            if builds.builders.get(key) is self:
                del builds.builders[key]
            builds.changed.notify_all()

    async def _build_anew(self, emit: Emit) -> Environment | Exit:
        builds, order, task = self._builds, self._order, self._task
        began_ms = monotonic_ms()
        folder = await builds.cache.begin(order.key, task.lease)
        await builds.files.checkout(order.store, order.files, folder / "src")
        environment = Environment(folder, order.recipe, is_built=False)
        env = order.recipe.environment(task.env)
        scratch = task.folder / BUILD_FOLDER
        builds.files.make_folder(scratch / "work")
        build = Task(f"{task.lease}-build", (), env, task.gpus, scratch, task.image, environment=environment)
        ended = await self._run_build(build, emit)
        if ended != Exit(0):
            return ended
        if self._ending:  # a script that was told to stop may exit with 0 before it has finished
            return STOPPED
        size_bytes = await self._store.keep(build, environment)
        if size_bytes is not None:
            builds.cache.mark_built(folder, size_bytes, monotonic_ms() - began_ms)
            builds.nursery.start_soon(builds.cache.make_safe, folder)
        return environment._replace(is_built=True)

    async def _run_build(self, task: Task, emit: Emit) -> Exit:
        build = self._build = await self._runtime.start(task)
        self._repeat_signal(build)
        ended = []

        async def wait() -> None:
            ended.append(await build.wait(lambda _, data: emit(STDERR, data)))  # stdout is the job's alone

        await race(wait, partial(self._limit_time, build, emit))
        self._unseen_in_build_ms = build.unseen_ms
        self._build = None
        return ended[0]

    async def _limit_time(self, build: Running, emit: Emit) -> None:
        left_s = limits.BUILD_S
        while left_s:
            await trio.sleep(1)
            if not self.is_frozen:
                left_s -= 1
        emit(STDERR, f"meshpeer: a build may take {limits.BUILD_S // 3600} hours at most\n".encode())
        build.signal("kill")
        await trio.sleep_forever()
