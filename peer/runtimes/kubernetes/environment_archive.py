"""Moving an environment between a pod and the provider, as a tar stream that only pods ever unpack.

A manifest would not do, since an environment has links to the image's Python.
"""

import io
import shutil
import tarfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import trio

from meshpeer.peer.messaging.link import Link
from meshpeer.peer.runtimes.environment.commands import IN_CONTAINER
from meshpeer.peer.runtimes.kubernetes.writable_root import Baseline
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError, PeerFault
from meshpeer.protocol.messages import Chunk, Eof

REMOVED = "MESHPEER.removed"  # marks an entry for a path that the image has, and the environment must not


class _LinkFile(io.RawIOBase):
    """A link's chunks as a file, for a thread."""

    def __init__(self, link: Link, most_bytes: int) -> None:
        self._link = link
        self._left_bytes = most_bytes
        self._unread = memoryview(b"")
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        piece = bytes(data[: limits.CHUNK_BYTES])
        trio.from_thread.run(self._link.send, Chunk(data=piece))
        return len(piece)

    def readinto(self, buffer: Any) -> int:
        if not (self._unread or self._has_ended):
            self._unread = memoryview(trio.from_thread.run(self._receive))
            self._has_ended = not self._unread
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size

    async def _receive(self) -> bytes:
        message: Chunk | Eof = await self._link.receive(Chunk, Eof)
        data = message.data if isinstance(message, Chunk) else b""
        self._left_bytes -= len(data)
        if self._left_bytes < 0:
            raise PeerFault("an environment that is larger than its lease's disk")
        return data


async def _in_thread(work: Callable[[], object]) -> None:
    try:
        await trio.to_thread.run_sync(work)
    except (OSError, tarfile.TarError) as error:
        raise FileError(f"cannot copy the environment: {error}") from None


async def send(link: Link, write: Callable[[BinaryIO], object]) -> None:
    """Send all that `write` writes. It runs in a thread."""

    def write_all() -> None:
        file = io.BufferedWriter(_LinkFile(link, 0), limits.CHUNK_BYTES)
        write(file)
        file.flush()

    await _in_thread(write_all)
    await link.send(Eof())


async def receive(link: Link, read: Callable[[BinaryIO], object], most_bytes: int) -> None:
    """Let `read` read what `send` sends. It runs in a thread."""

    def read_all() -> None:
        file = io.BufferedReader(_LinkFile(link, most_bytes), limits.CHUNK_BYTES)
        read(file)
        file.read()  # the archive's padding

    await _in_thread(read_all)


def pack(folder: Path, image: Baseline | None, file: BinaryIO) -> None:
    """Pack an environment's folder, and what its setup script has changed in the image."""
    changed, removed = image.compare() if image else ([], [])
    with tarfile.open(fileobj=file, mode="w|") as archive:
        for path in removed:
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.pax_headers = {REMOVED: "yes"}
            archive.addfile(entry)
        for path in changed:
            archive.add(path, recursive=False)
        archive.add(folder, IN_CONTAINER)


def _make_way(entry: tarfile.TarInfo, root: str) -> tarfile.TarInfo | None:
    """Remove what the entry replaces. Writing into it could follow a link, or alter a running program."""
    path = Path(root, entry.name)
    is_removed = REMOVED in entry.pax_headers
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
    elif is_removed or not entry.isdir():
        shutil.rmtree(path)
    return None if is_removed else entry


def unpack(file: BinaryIO) -> None:
    """Call this only in a pod, where the archive can reach nothing that its buyer's job could not."""
    with tarfile.open(fileobj=file, mode="r|") as archive:
        archive.extractall("/", numeric_owner=True, filter=_make_way)
