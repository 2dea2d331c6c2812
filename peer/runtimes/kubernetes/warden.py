"""The first process of a job's container. It runs the job as the process runtime would, for the provider."""

import os
import re
import signal
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import trio

from meshpeer.peer.bell import Bell, race
from meshpeer.peer.guests import attend
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.link import Handler, Link
from meshpeer.peer.runtimes.kubernetes import talk
from meshpeer.peer.runtimes.kubernetes.talk import (
    Collect,
    Ended,
    Follow,
    Furnish,
    Glance,
    Glimpse,
    Run,
    Signal,
    Steer,
    Visit,
)
from meshpeer.peer.runtimes.process import ProcessRuntime
from meshpeer.peer.splice import BROKEN, bridge
from meshpeer.peer.transfer.disk import DiskFiles
from meshpeer.peer.transfer.exchange import Shipment, receive_folder
from meshpeer.peer.world import JOB_FOLDERS, Running, Task
from meshpeer.protocol import limits
from meshpeer.protocol.errors import MeshError, Refused
from meshpeer.protocol.manifest import Entry, Manifest, assemble
from meshpeer.protocol.messages import Done, Exec, Folder, Heartbeat, Message, Output

ROOT = Path(talk.ROOT)
STORE = ROOT / ".store"
KILLS = "/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"


def _oom_kills() -> int:
    for path in KILLS:
        with suppress(OSError, IndexError):
            return int(re.findall(r"oom_kill (\d+)", Path(path).read_text())[0])
    return 0


class Warden:
    def __init__(self) -> None:
        self._files, self._runtime = DiskFiles(), ProcessRuntime(enclosure=None, python=talk.PYTHON)
        self._log = JobLog(self._files.open_log(ROOT / ".log"))
        self._work: list[Entry] = []
        self._pristine: Manifest | None = None
        self._stamps: dict[bytes, object] = {}
        self._job: Running | None = None
        self._ended: Ended | None = None
        self._signal: Signal = "thaw"
        self._follower: Link | None = None
        self._started = Bell()

    @property
    def handlers(self) -> dict[type[Message], Handler]:
        return {
            Furnish: self._furnish,
            Run: self._run,
            Follow: self._follow,
            Glance: self._glance,
            Collect: self._collect,
            Exec: self._exec,
            Visit: self._connect,
        }

    async def _furnish(self, link: Link, request: Furnish) -> None:
        manifest = await receive_folder(link, self._files, await link.receive(Folder), STORE, durable=False)
        await self._files.checkout(STORE, manifest, ROOT / request.into)
        if request.into == "work":
            self._work[:0] = manifest.entries
        await link.send(Done())

    async def _run(self, link: Link, request: Run) -> None:
        files = self._files
        if request.trial:
            self._pristine = self._pristine or assemble(self._work)
            await files.revert(STORE, self._pristine, ROOT / "work", self._stamps)
            for folder in (ROOT / "output", ROOT / "checkpoint", Path("/tmp")):
                await files.revert(STORE, Manifest(), folder, {})
        else:
            await files.remove(STORE)
        image = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")}
        env = image | {"HOME": f"{ROOT}/home", "USER": "mesh"} | request.env
        self._log.file.truncate(0)
        self._ended, self._signal = None, "thaw"
        self._job = await self._runtime.start(Task("", request.command, env, request.cards.gpus, ROOT))
        self._started.ring()
        await link.send(Done())

    async def watch_jobs(self) -> None:
        while True:
            await self._started.until(lambda: self._job)
            assert self._job
            kills = _oom_kills()
            try:
                code = (await self._job.wait(self._log.append)).code
            except MeshError:  # its keeper was killed, so only the container's end will stop it
                os._exit(137)
            self._job, self._ended = None, Ended(code=code, out_of_memory=bool(code) and _oom_kills() > kills)
            self._log.grown.ring()

    def _steer(self, what: Signal) -> None:
        if self._job and what != self._signal and (self._signal != "stop" or what == "kill"):
            self._signal = what
            self._job.signal(what)

    async def _follow(self, link: Link, request: Follow) -> None:
        async def listen() -> None:
            while True:
                self._steer((await link.receive(Steer, within_s=limits.SILENCE_S)).signal)

        if not (self._job or self._ended):
            raise Refused("its pod has no job")
        self._follower = link
        try:
            await race(listen, partial(self._speak, link, request.seen))
        finally:
            if self._follower is link:  # it would work unbilled
                self._steer("freeze")

    def _has_news(self, offset: int) -> bool:
        return bool(self._ended) or offset < self._log.file.size

    async def _speak(self, link: Link, seen: int) -> None:
        offset = 0
        while not (self._ended and offset == self._log.file.size):
            pieces, offset = self._log.batch(offset)
            if news := [Output(stream=stream, data=data) for stream, data in pieces[seen:]]:
                await link.send(*news)
            seen = max(seen - len(pieces), 0)
            with trio.move_on_after(talk.BEAT_S) as quiet:
                await self._log.grown.until(partial(self._has_news, offset))
            if quiet.cancelled_caught:
                await link.send(Heartbeat(frozen=self._signal == "freeze"))
        self._follower = None
        await link.send(self._ended)

    async def _glance(self, link: Link, request: Glance) -> None:
        look = await self._files.look(ROOT / "checkpoint", request.known)
        await link.send(Glimpse(mark=look.mark, writing=look.writing, size=look.size))

    async def _collect(self, link: Link, request: Collect) -> None:
        root = ROOT / request.folder
        await Shipment(link, self._files, await self._files.scan(root), root, None).complete()

    def _running(self) -> Running:
        if self._job is None:
            raise Refused("the job has ended")
        return self._job

    async def _exec(self, link: Link, request: Exec) -> None:
        guest = await self._running().enter(request.command, request.terminal)
        with closing(link):
            await attend(link, guest)

    async def _connect(self, link: Link, request: Visit) -> None:
        async with await self._running().connect(request.port) as stream:
            with closing(link), suppress(*BROKEN):
                await link.send(Done())
                await bridge(talk.socket_of(link), stream)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the first process gets only the signals that it handles
    for name in (*JOB_FOLDERS, "home"):
        (ROOT / name).mkdir(exist_ok=True)
    warden = Warden()
    trio.run(talk.serve, talk.WARDEN_PORT, warden.handlers, warden.watch_jobs)


if __name__ == "__main__":
    main()
