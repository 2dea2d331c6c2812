"""A job of any runtime, with what it has printed so far."""

import os

import trio

from meshpeer.peer.interfaces.runtime import JOB_FOLDERS, Task
from meshpeer.peer.node.adapters import find_gpus

GPUS = find_gpus("h100:8").devices[2:6:3]


class Watched:
    async def start(self, nursery, runtime, folder, *command, env=None, image=None, **more):
        for name in JOB_FOLDERS:
            (folder / name).mkdir(exist_ok=True)
        self.lease, gpus = os.urandom(16).hex(), getattr(runtime, "devices", GPUS)[:2]
        runtime.hold(self.lease, gpus, folder)
        image = (
            await runtime.pull(image, None, lambda *_: None, self.lease) if runtime.survives_restart else None
        )
        self.job = await runtime.start(Task(self.lease, command, env or {}, gpus, folder, image, **more))
        return self.watch(nursery)

    def watch(self, nursery):
        self.streams, self.code, self.ended = {1: b"", 2: b""}, None, trio.Event()
        self.scope = trio.CancelScope()
        nursery.start_soon(self._wait)
        return self

    def _emit(self, stream, data):
        self.streams[stream] += data

    async def _wait(self):
        with self.scope:
            self.exit = await self.job.wait(self._emit)
            self.code = self.exit.code
        self.ended.set()

    async def lines(self, count):
        with trio.fail_after(30):
            while self.streams[1].count(b"\n") < count:
                await trio.sleep(0.01)
        return self.streams[1].decode().split()

    async def result(self):
        with trio.fail_after(30):
            await self.ended.wait()
        return self.code, self.streams[1], self.streams[2]
