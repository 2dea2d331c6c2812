"""The conversation that moves a folder, in either direction: a manifest, then only what is missing."""

from collections.abc import Callable
from contextlib import closing
from itertools import compress
from pathlib import Path

import trio

from meshpeer.peer.link import Link
from meshpeer.peer.world import Files
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, pack
from meshpeer.protocol.errors import LinkLost, PeerFault, Refused
from meshpeer.protocol.manifest import Manifest, unpack_manifest
from meshpeer.protocol.messages import Chunk, Done, Folder, Want
from meshpeer.protocol.text import format_bytes

Progress = Callable[[int, int], None]  # bytes moved, and bytes to move


def _unwatched(done: int, total: int) -> None:
    pass


async def send_folder(
    link: Link,
    files: Files,
    manifest: Manifest,
    root: Path,
    store: Path | None,
    progress: Progress = _unwatched,
) -> None:
    packed, contents, step = pack(manifest), manifest.contents, limits.CHUNK_BYTES
    allowed_s = limits.staging_s(manifest.size + len(packed), len(manifest.entries))
    with trio.move_on_after(allowed_s):
        chunks = (Chunk(data=packed[at : at + step]) for at in range(0, len(packed), step))
        await link.send(Folder(manifest_bytes=len(packed)), *chunks)
        want = await link.receive(Want, within_s=limits.staging_s(len(packed), len(contents)))
        if len(want.wanted) != len(contents):
            raise PeerFault("a request for files that were not offered")
        wanted = list(compress(contents, want.wanted))
        done, total = 0, sum(entry.size for entry in wanted)
        progress(done, total)
        with closing(files.source(root, store, wanted)) as source:
            while done < total:
                data = await source.read()
                with trio.move_on_after(limits.staging_s(len(data), 0)) as sending:
                    await link.send(Chunk(data=data))
                if sending.cancelled_caught:
                    raise LinkLost("the peer stopped taking files")
                done += len(data)
                progress(done, total)
        await link.receive(Done, within_s=allowed_s)
        return
    raise LinkLost("the transfer was too slow")


async def receive_folder(
    link: Link,
    files: Files,
    offer: Folder,
    store: Path,
    *,
    durable: bool,
    expected: bytes | None = None,
    room_bytes: int = limits.FOLDER_BYTES,
    beside: Manifest | None = None,
    progress: Progress = _unwatched,
) -> Manifest:
    """Fill `store`. The caller answers Done once it has made use of the files.

    With `beside`, the store keeps no other contents, so transfers that fail cannot pile up.
    """
    with trio.move_on_after(limits.staging_s(offer.manifest_bytes, 0)) as deadline:
        packed = bytearray()
        while len(packed) < offer.manifest_bytes:
            packed += await _chunk(link, offer.manifest_bytes - len(packed))
        if expected not in (None, digest(bytes(packed))):
            raise PeerFault("the outputs are not those in the receipt")
        manifest = unpack_manifest(bytes(packed))
        if manifest.size > room_bytes:
            raise Refused(f"the files are over this lease's {format_bytes(room_bytes)} of disk")
        if beside is not None:
            await files.retain(store, Manifest.model_construct(entries=beside.entries + manifest.entries))
        contents = manifest.contents
        missing = await files.missing(store, contents)
        wanted = list(compress(contents, missing))
        done, total = 0, sum(entry.size for entry in wanted)
        deadline.deadline += limits.staging_s(total, len(manifest.entries))
        with closing(files.sink(store, wanted, durable=durable)) as sink:
            await link.send(Want(wanted=bytes(missing)))
            progress(done, total)
            while done < total:
                data = await _chunk(link, total - done)
                await sink.write(data)
                done += len(data)
                progress(done, total)
        return manifest
    raise LinkLost("the transfer was too slow")


async def _chunk(link: Link, left: int) -> bytes:
    chunk = await link.receive(Chunk)
    if len(chunk.data) > left:
        raise PeerFault("more data than was announced")
    return chunk.data
