"""The container that lets the provider read a job's folders, while it runs and after any end of it.

It is apart from the job's container, because on cgroup v2 the kernel kills every process of a container that
runs out of RAM. The pod's volumes last for as long as this one runs.
"""

import os
from pathlib import Path

import trio

from meshpeer.peer.folders.selection import Place, Stats
from meshpeer.peer.messaging.link import Handler, Link
from meshpeer.peer.runtimes.kubernetes import pod_rpc
from meshpeer.peer.runtimes.kubernetes.listings import receive_listing, send_listing
from meshpeer.peer.runtimes.kubernetes.pod_rpc import Collect, ListFiles
from meshpeer.peer.transfer.disk import DiskFiles
from meshpeer.peer.transfer.folder_sync import FolderSender
from meshpeer.protocol.messages import Message

ROOT = Path(pod_rpc.ROOT)


class FileServer:
    def __init__(self) -> None:
        self._files = DiskFiles()
        self._inspected: Stats = {}  # the checkpoint folder, as last listed

    async def list_files(self, link: Link, request: ListFiles) -> None:
        place = Place(ROOT / request.folder, request.under)
        known = self._inspected if request.inspect else None
        listing = await self._files.listing(place, skip=request.skip, known=known)
        if request.inspect:
            self._inspected = listing.stats
        await send_listing(link, listing)

    async def collect(self, link: Link, request: Collect) -> None:
        place = Place(ROOT / request.folder, request.under)
        if request.chosen:
            chosen = await receive_listing(link)
            manifest = await self._files.copy(place, chosen, None, timed=request.timed)
        else:
            manifest = await self._files.scan(place.root)
        folder = place.root / os.fsdecode(place.under)
        await FolderSender(link, self._files, manifest, folder, None).complete()


def main() -> None:
    server = FileServer()
    handlers: dict[type[Message], Handler] = {ListFiles: server.list_files, Collect: server.collect}
    trio.run(pod_rpc.serve, pod_rpc.FILES_PORT, handlers)


if __name__ == "__main__":
    main()
