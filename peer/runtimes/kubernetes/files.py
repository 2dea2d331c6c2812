"""The provider's files, where a lease's folders are really in its pod.

Ours are copies: what is put in them goes to the pod, and what is read from them comes from it first.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

import trio

from meshpeer.peer.runtimes.kubernetes.pod import LeasePod
from meshpeer.peer.runtimes.kubernetes.talk import FILES_PORT, Collect, Furnish, Glance, Glimpse
from meshpeer.peer.transfer.disk import DiskFiles
from meshpeer.peer.transfer.exchange import Shipment, receive_folder
from meshpeer.peer.world import Look
from meshpeer.protocol import limits
from meshpeer.protocol.codec import dump, load, pack
from meshpeer.protocol.errors import FileError, PeerError, Refused
from meshpeer.protocol.manifest import Manifest, unpack_manifest
from meshpeer.protocol.messages import Done, Folder

SLOWEST_BYTES_A_SECOND, HASHED_BYTES_A_SECOND = 10 * limits.MIB, 200 * limits.MIB  # the GPUs wait, unbilled
ARRIVING = "arriving"
LISTING = "output.listing"  # a scan of our copy would not tell what was left out, or why all was


@contextmanager
def _as_file_errors() -> Iterator[None]:
    try:
        yield
    except PeerError as error:
        raise FileError(str(error)) from None


class PodFiles(DiskFiles):
    def __init__(self, pods: Mapping[str, LeasePod]) -> None:
        super().__init__()
        self._pods = pods

    def _pod_of(self, root: Path) -> LeasePod | None:
        return next((pod for pod in self._pods.values() if pod.folder == root.parent), None)

    async def checkout(self, store: Path, manifest: Manifest, root: Path) -> None:
        await super().checkout(store, manifest, root)
        if pod := self._pod_of(root):
            with _as_file_errors():
                into: Literal["work", "checkpoint"] = "work" if root.name == "work" else "checkpoint"
                with closing(await pod.call(Furnish(into=into))) as link:
                    await Shipment(link, self, manifest, store, store).complete()

    async def look(self, root: Path, known: bytes) -> Look:
        if (pod := self._pod_of(root)) is None:
            return await super().look(root, known)
        with _as_file_errors():
            seen = await pod.ask(Glance(known=known), Glimpse, port=FILES_PORT)
        return Look(seen.mark, seen.writing, size=seen.size)

    async def keep(self, root: Path, store: Path, room_bytes: int) -> Manifest:
        if (pod := self._pod_of(root)) is None:
            return await super().keep(root, store, room_bytes)
        with _as_file_errors():
            return await self._collect(pod, Collect.model_validate({"folder": root.name}), store, room_bytes)

    async def _collect(self, pod: LeasePod, request: Collect, store: Path, room_bytes: int) -> Manifest:
        def progress(done: int, total: int) -> None:
            patience.deadline = began + done / SLOWEST_BYTES_A_SECOND

        began = trio.current_time() + 2 * limits.REPLY_S + room_bytes / HASHED_BYTES_A_SECOND
        with closing(await pod.call(request, FILES_PORT)) as link, trio.move_on_at(began) as patience:
            offer = await link.receive(Folder, within_s=math.inf)
            durable = store.name != ARRIVING  # other stores have no pack
            manifest = await receive_folder(
                link, self, offer, store, durable=durable, room_bytes=room_bytes, progress=progress
            )
            await link.send(Done())
            return manifest
        raise PeerError("its pod gave the job's files up too slowly")

    async def bring_outputs(self, pod: LeasePod) -> None:
        assert pod.folder
        root, store = pod.folder / "output", pod.folder / ARRIVING
        async with pod.collecting:
            try:
                manifest = await self._collect(pod, Collect(folder="output"), store, pod.most_stored_bytes)
                await self.remove(root)
                await super().checkout(store, manifest, root)
                listing: bytes | str = pack(manifest)
            except Refused as error:
                listing = str(error)
            await self.remove(store)
            (pod.folder / LISTING).write_bytes(dump(listing))

    async def scan(self, root: Path) -> Manifest:
        if (pod := self._pod_of(root)) and pod.running:
            with _as_file_errors():
                await self.bring_outputs(pod)
        with suppress(FileNotFoundError):
            if isinstance(listing := load((root.parent / LISTING).read_bytes()), str):
                raise FileError(listing)
            return unpack_manifest(listing)
        return await super().scan(root)
