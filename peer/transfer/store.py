"""Contents by hash, on disk. Blocking; every byte is hashed on its way in and on its way out."""

import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from hashlib import sha256
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from meshpeer.peer.transfer.confine import Confined
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.manifest import PARTS, Entry, Manifest, mismatch
from meshpeer.protocol.text import format_bytes

SPARE_DISK_BYTES = 256 * limits.MIB  # the ledger must always have room
FEW_FILES = 64
IN_MEMORY_BYTES = 16 * limits.MIB


class Changed(FileError):
    pass


def _blob(store: Path, digest: bytes) -> str:
    return f"{store}/{digest.hex()}"


def _checked(file: FileIO, entry: Entry) -> Iterator[bytes]:
    """The entry's bytes. The last piece is held back if the file is not what was hashed."""
    hasher, left = blake3(), entry.size
    with file:
        while left:
            data = file.read(min(left, limits.CHUNK_BYTES))
            hasher.update(data)
            left -= len(data)
            if not data or (not left and hasher.digest() != entry.digest):
                raise Changed(f"{os.fsdecode(entry.path)!r} changed after it was hashed. Run the job again.")
            yield data


def holds(store: Path, digest: bytes, size: int) -> bool:
    """A peer who names a stored hash with another size must send it, and so is found out."""
    try:
        os.utime(blob := _blob(store, digest))  # which also spares it from pruning
        return os.stat(blob).st_size == size
    except FileNotFoundError:
        return False


def take_in(file: FileIO, most: int, store: Path | None) -> tuple[int, bytes]:
    """A file's size and hash. With `store`, the very bytes that were hashed are kept there."""
    hasher, size = blake3(), 0

    def pieces() -> Iterator[bytes]:
        nonlocal size
        while data := file.read(min(most - size, limits.CHUNK_BYTES)):
            hasher.update(data)
            size += len(data)
            yield data

    if store is None:
        deque(pieces(), 0)
        return size, hasher.digest()
    if most > IN_MEMORY_BYTES:
        _make_room(store, most)
        with open(partial := _partial(store), "wb") as copy:
            copy.writelines(pieces())
        os.replace(partial, _blob(store, hasher.digest()))
        return size, hasher.digest()
    whole = list(pieces())  # so that a copy which is there is not rewritten
    if not holds(store, digest := hasher.digest(), size):
        _make_room(store, most)
        _put(store, digest, whole)
    return size, digest


def _write_new(
    path: str | bytes, pieces: Iterable[bytes | memoryview], mode: int = 0o666, at: int | None = None
) -> None:
    """With no file object, which would double the calls that a small file takes."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=at)
    try:
        for piece in pieces:
            left = memoryview(piece)
            while left:
                left = left[os.write(fd, left) :]
    finally:
        os.close(fd)


def _put(store: Path, digest: bytes, pieces: Sequence[bytes | memoryview]) -> None:
    """For checked bytes that need not outlast a power cut. Until they are all there, `holds` says no."""
    try:
        _write_new(_blob(store, digest), pieces)
    except FileExistsError:
        _write_new(partial := _partial(store), pieces)
        os.replace(partial, _blob(store, digest))


def retain(store: Path, manifest: Manifest) -> None:
    wanted = {entry.digest.hex() for entry in manifest.entries}
    for blob in store.rglob("*"):
        if blob.name not in wanted and blob.name != PARTS:
            blob.unlink(missing_ok=True)


def share(store: Path, other: Path, contents: Sequence[Entry]) -> None:
    """By hard links, which is safe because nothing in a store is ever rewritten."""
    _make_room(other, 0)
    for entry in contents:
        if not holds(other, entry.digest, entry.size):
            try:
                os.link(_blob(store, entry.digest), partial := _partial(other))
            except OSError:  # a file system without them
                with open(partial := _partial(other), "wb") as copy:
                    copy.writelines(_stored(store, entry))
                    copy.flush()
                    os.fsync(copy.fileno())
            os.replace(partial, _blob(other, entry.digest))
    with closing(Confined(other)) as folder:
        os.fsync(folder.folder(b""))


def _partial(store: Path) -> str:
    return f"{store}/partial-{secrets.token_hex(8)}"


def _make_room(store: Path, size: int) -> None:
    if not os.path.isdir(store):
        store.mkdir(parents=True, exist_ok=True)
    if size and size + SPARE_DISK_BYTES > shutil.disk_usage(store).free:
        raise FileError(f"The disk has no room for {format_bytes(size)} of files.")


def read_contents(root: Path, store: Path | None, contents: Sequence[Entry]) -> Generator[bytes, None, None]:
    """The files' bytes, joined and cut into full chunks. A copy in the store is preferred."""
    chunk: list[bytes] = []
    size = 0
    for entry in contents:
        if store and os.path.exists(_blob(store, entry.digest)):
            pieces = _stored(store, entry)
        else:
            with closing(Confined(root)) as folder:
                pieces = _checked(folder.read(entry.path), entry)
        for piece in pieces:
            if size + len(piece) > limits.CHUNK_BYTES:
                yield b"".join(chunk)
                chunk, size = [], 0
            chunk.append(piece)
            size += len(piece)
    if chunk:
        yield b"".join(chunk)


def _stored(store: Path, entry: Entry) -> Iterator[bytes]:
    try:
        yield from _checked(FileIO(_blob(store, entry.digest)), entry) if entry.size else ()
    except Changed:
        os.unlink(_blob(store, entry.digest))  # so that the next transfer replaces it
        raise FileError(f"The stored copy of {os.fsdecode(entry.path)!r} was damaged.") from None


class Intake:
    """Cuts joined contents back into files. One gets its name only when it is whole and sound."""

    def __init__(self, store: Path, contents: Sequence[Entry], durable: bool) -> None:
        self._store, self._partial = store, _partial(store)
        part = _blob(store / PARTS, contents[0].digest) if contents else ""
        self.held = 0
        with suppress(FileNotFoundError):
            self.held = size if (size := os.stat(part).st_size) < contents[0].size else 0
        _make_room(store, sum(entry.size for entry in contents) - self.held)
        # For many files, one flush of the whole disk is far cheaper than one for each.
        self._sync_each, self._sync_all = (
            durable and len(contents) <= FEW_FILES,
            durable and len(contents) > FEW_FILES,
        )
        self._durable = durable
        self._waiting = list(reversed(contents))
        self._file: BinaryIO | None = None
        self._hasher = blake3()
        self._left = 0
        if self.held:
            os.rename(part, self._partial)  # so that no other transfer takes it too
            self._file, self._left = open(self._partial, "r+b"), contents[0].size - self.held  # noqa: SIM115
        self._resuming = self._unhashed = bool(self.held)

    def write(self, data: bytes) -> None:
        while self._unhashed and self._file:
            self._hasher.update(kept := self._file.read(limits.CHUNK_BYTES))
            self._unhashed = bool(kept)
        view = memoryview(data)
        while view:
            if self._file is None and self._waiting[-1].size <= len(view) and not self._durable:
                entry = self._waiting.pop()
                whole, view = view[: entry.size], view[entry.size :]
                if blake3(whole).digest() != entry.digest:
                    raise mismatch(resumed=False)
                _put(self._store, entry.digest, [whole])
                continue
            if self._file is None:
                self._file = open(self._partial, "wb")  # noqa: SIM115 - it outlives this call
                self._left = self._waiting[-1].size
                self._hasher.reset()
            piece, view = view[: self._left], view[self._left :]
            self._file.write(piece)
            self._hasher.update(piece)
            self._left -= len(piece)
            if not self._left:
                self._finish(self._file, self._waiting.pop())

    def _finish(self, file: BinaryIO, entry: Entry) -> None:
        if self._hasher.digest() != entry.digest:
            raise mismatch(resumed=self._resuming)
        self._resuming = False
        if self._sync_each:
            file.flush()
            os.fsync(file.fileno())
        file.close()
        os.replace(self._partial, _blob(self._store, entry.digest))
        self._file = None
        if self._sync_all and not self._waiting:
            os.sync()
        elif self._sync_each and not self._waiting:
            with closing(Confined(self._store)) as folder:
                os.fsync(folder.folder(b""))

    def close(self) -> None:
        if self._file:
            with suppress(OSError), self._file:
                if self._left:
                    self._file.flush()
                    (self._store / PARTS).mkdir(exist_ok=True)
                    os.replace(self._partial, _blob(self._store / PARTS, self._waiting[-1].digest))
            with suppress(OSError):
                os.unlink(self._partial)


class Inflow:
    """One file whose size and hash are not known until it ends."""

    def __init__(self, store: Path) -> None:
        _make_room(store, 0)
        self._store, self._partial = store, _partial(store)
        self._file = open(self._partial, "wb")  # noqa: SIM115 - it outlives this call
        self.restart()

    def restart(self) -> None:
        self.size, self.sha256, self._hasher = self._file.truncate(self._file.seek(0)), sha256(), blake3()

    def write(self, data: bytes) -> None:
        self.size += self._file.write(data)
        self.sha256.update(data)
        self._hasher.update(data)

    def finish(self) -> bytes:
        self._file.close()
        os.replace(self._partial, _blob(self._store, self._hasher.digest()))
        return self._hasher.digest()

    def close(self) -> None:
        with suppress(OSError), closing(self._file):
            os.unlink(self._partial)


def checkout(store: Path, manifest: Manifest, root: Path) -> None:
    """Copies, not hard links: a job may change its files, and the store must not change with them."""
    _make_room(root, manifest.size)
    partial = f".meshpeer-{secrets.token_hex(8)}".encode()
    with closing(Confined(root)) as folder:
        for entry in manifest.entries:
            if entry.kind == "folder":
                folder.make_folder(entry.path)
                continue
            parent, name = folder.parent(entry.path)
            try:
                _create(store, entry, parent, partial)
                # A rename replaces a link that is in the way, where opening would follow it.
                os.replace(partial, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException as error:
                with suppress(OSError):
                    os.unlink(partial, dir_fd=parent)
                if isinstance(error, OSError):
                    error.filename = os.fsdecode(entry.path)
                raise


def _create(store: Path, entry: Entry, parent: int, name: bytes) -> None:
    if entry.kind == "link":
        target = os.path.relpath(b"/" + entry.target, b"/" + os.path.dirname(entry.path))
        os.symlink(target, name, dir_fd=parent)
        return
    _write_new(name, _stored(store, entry), 0o777 if entry.executable else 0o666, parent)


def prune(store: Path, unused_s: float, quota_bytes: int) -> None:
    found = []  # as little as will do for each, since a cache may hold millions
    for folder, _, names in os.walk(store):
        for name in names:
            with suppress(FileNotFoundError):
                info = os.stat(f"{folder}/{name}")
                found.append((info.st_mtime, info.st_size, folder, name))
    found.sort(reverse=True)
    horizon, kept = time.time() - unused_s, 0
    for used, size, folder, name in found:
        kept += max(size, 4096)  # a small file takes a whole block
        with suppress(FileNotFoundError):
            if (used < horizon or kept > quota_bytes) and os.stat(
                blob := f"{folder}/{name}"
            ).st_mtime == used:
                os.unlink(blob)
