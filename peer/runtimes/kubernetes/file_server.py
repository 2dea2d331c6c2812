"""The container that lets the provider read a job's folders, while it runs and after any end of it.

It is apart from the job's container, because on cgroup v2 the kernel kills every process of a container that
runs out of RAM. The pod's volumes last for as long as this one runs.
"""

from pathlib import Path

import trio

from meshpeer.peer.link import Handler, Link
from meshpeer.peer.runtimes.kubernetes import talk
from meshpeer.peer.runtimes.kubernetes.talk import Collect, Glance, Glimpse
from meshpeer.peer.transfer.disk import DiskFiles
from meshpeer.peer.transfer.exchange import Shipment
from meshpeer.protocol.messages import Message

ROOT = Path(talk.ROOT)


class FileServer:
    def __init__(self) -> None:
        self._files = DiskFiles()

    async def glance(self, link: Link, request: Glance) -> None:
        look = await self._files.look(ROOT / "checkpoint", request.known)
        await link.send(Glimpse(mark=look.mark, writing=look.writing, size=look.size))

    async def collect(self, link: Link, request: Collect) -> None:
        root = ROOT / request.folder
        await Shipment(link, self._files, await self._files.scan(root), root, None).complete()


def main() -> None:
    server = FileServer()
    handlers: dict[type[Message], Handler] = {Glance: server.glance, Collect: server.collect}
    trio.run(talk.serve, talk.FILES_PORT, handlers)


if __name__ == "__main__":
    main()
