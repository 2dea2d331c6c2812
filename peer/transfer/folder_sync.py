"""The conversation that moves a folder, in either direction: a manifest, then only what is missing."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import compress
from pathlib import Path

import trio

from meshpeer.peer.interfaces.files import Files, Sink
from meshpeer.peer.messaging.link import Link, Silence
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, pack
from meshpeer.protocol.errors import LinkLost, PeerFault, Refused
from meshpeer.protocol.manifest import Entry, Manifest, unpack_manifest
from meshpeer.protocol.messages import Chunk, Done, Folder, Want
from meshpeer.protocol.text import format_bytes

Progress = Callable[[int, int], None]  # bytes moved, and bytes to move

BRIEF_BYTES = 128 * limits.KIB


def _ignore_progress(done: int, total: int) -> None:
    pass


class FolderSender:
    """Sends a folder. Its steps are separate methods, so that a caller can save round trips between them."""

    def __init__(
        self,
        link: Link,
        files: Files,
        manifest: Manifest,
        root: Path,
        store: Path | None,
        progress: Progress = _ignore_progress,
    ) -> None:
        self._link = link
        self._progress = progress
        self._packed = pack(manifest)
        self._contents = manifest.contents
        self._source = partial(files.source, root, store)
        self._allowed_s = limits.staging_s(manifest.size + len(self._packed), len(manifest.entries))
        self._offered = False

    @property
    def is_brief(self) -> bool:
        """Whether the manifest is small enough to wait, unread, in a stream's first window."""
        return len(self._packed) <= BRIEF_BYTES

    async def offer(self) -> None:
        self._offered = True
        packed = self._packed
        step = limits.CHUNK_BYTES
        chunks = (Chunk(data=packed[at : at + step]) for at in range(0, len(packed), step))
        await self._link.send(Folder(manifest_bytes=len(packed), digest=digest(packed)), *chunks)

    async def send(self) -> None:
        with trio.move_on_after(self._allowed_s):
            if not self._offered:
                await self.offer()
            want = await self._link.receive(
                Want, within_s=limits.staging_s(len(self._packed), len(self._contents))
            )
            wanted = list(compress(self._contents, want.wanted))
            most_held = wanted[0].size - 1 if wanted else 0  # the peer may hold a part of the first file
            if len(want.wanted) != len(self._contents) or want.held > most_held:
                raise PeerFault("a request for files that were not offered")
            await self._send_contents(wanted, want.held)
            return
        raise LinkLost("the transfer was too slow")

    async def _send_contents(self, wanted: list[Entry], held: int) -> None:
        """Send the wanted files, except for the first `held` bytes, which the peer has.

        Those bytes are still read, since only a whole file can be checked against its hash.
        """
        done = 0
        total = sum(entry.size for entry in wanted)
        self._progress(held, total)
        with closing(self._source(wanted)) as source:
            while done < total:
                data = await source.read()
                done += len(data)
                if done > held:
                    allowed_s = limits.staging_s(len(data), 0) + limits.reread_s(held)
                    with trio.move_on_after(allowed_s) as sending:
                        await self._link.send(Chunk(data=data[held - done :]))
                    if sending.cancelled_caught:
                        raise Silence("the peer stopped taking files")
                    self._progress(done, total)

    async def confirm(self) -> None:
        await self._link.receive(Done, within_s=self._allowed_s)

    async def complete(self) -> None:
        await self.send()
        await self.confirm()


async def receive_folder(
    link: Link,
    files: Files,
    offer: Folder,
    store: Path,
    *,
    durable: bool,
    expected: bytes | None = None,
    room_bytes: int = limits.FOLDER_BYTES,
    beside: Sequence[Entry] | None = None,
    other_store: Path | None = None,
    progress: Progress = _ignore_progress,
) -> Manifest:
    """Receive an offered folder into `store`. The caller answers Done once it has made use of the files.

    With `beside`, the store keeps no other contents, so transfers that fail cannot pile up.
    What `other_store` holds is taken from there.
    """
    with trio.move_on_after(limits.staging_s(offer.manifest_bytes, 0)) as deadline:
        manifest = await _receive_manifest(link, offer, expected)
        if manifest.size > room_bytes:
            raise Refused(f"the files are over this lease's {format_bytes(room_bytes)} of disk")
        if beside is not None:
            await files.retain(store, Manifest.model_construct(entries=(*beside, *manifest.entries)))
        contents = manifest.contents
        if other_store:
            lacking = await files.missing(other_store, contents)
            present = [entry for entry, lacks in zip(contents, lacking, strict=True) if not lacks]
            await files.share(other_store, store, present)
        missing = await files.missing(store, contents)
        wanted = list(compress(contents, missing))
        total = sum(entry.size for entry in wanted)
        deadline.deadline += limits.staging_s(total, len(manifest.entries))
        with closing(files.sink(store, wanted, durable=durable)) as sink:
            await link.send(Want(wanted=bytes(missing), held=sink.held))
            await _receive_contents(link, sink, total, progress)
        return manifest
    raise LinkLost("the transfer was too slow")


async def _receive_manifest(link: Link, offer: Folder, expected: bytes | None) -> Manifest:
    """Receive a manifest, and check it against the offer's hash and any `expected` one."""
    packed = bytearray()
    while len(packed) < offer.manifest_bytes:
        packed += await _receive_chunk(link, offer.manifest_bytes - len(packed))
    found = digest(bytes(packed))
    if expected is not None and expected != found:
        raise PeerFault("the outputs are not those in the receipt")
    if offer.digest != found:
        raise PeerFault("a manifest that does not match its hash")
    return unpack_manifest(bytes(packed))


async def _receive_contents(link: Link, sink: Sink, total: int, progress: Progress) -> None:
    done = sink.held
    progress(done, total)
    if done:
        await sink.write(b"")  # the sink now hashes what it holds, while the sender does the same
    while done < total:
        extra_s = limits.reread_s(done) if done == sink.held else 0
        data = await _receive_chunk(link, total - done, extra_s)
        await sink.write(data)
        done += len(data)
        progress(done, total)


async def _receive_chunk(link: Link, left: int, extra_s: float = 0) -> bytes:
    chunk = await link.receive(Chunk, within_s=limits.REPLY_S + extra_s)
    if len(chunk.data) > left:
        raise PeerFault("more data than was announced")
    return chunk.data
