"""A container's output, byte for byte, in a way that outlives the provider.

Docker's log drivers hold back a line until it ends, and some mangle bytes that are not text. So a `cat`
of its own session copies the attach stream to a file, and we follow the file.
"""

import ctypes
import fcntl
import os
import struct
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import trio

from meshpeer.protocol import limits
from meshpeer.protocol.errors import MeshError

_HEADER = struct.Struct("!BxxxI")  # Docker's frame header: the stream's number, and the frame's length
_IN_MODIFY = 2


def take_frames(unread: bytearray) -> Iterator[tuple[int, bytes]]:
    """Remove each complete frame from the buffer, and yield its stream and its data."""
    while len(unread) >= _HEADER.size:
        stream, size = _HEADER.unpack_from(unread)
        end = _HEADER.size + size
        if len(unread) < end:
            break
        if size and stream in (1, 2):
            yield stream, bytes(unread[_HEADER.size : end])
        del unread[:end]


def start_copying(attached: int, path: Path) -> "subprocess.Popen[bytes]":
    """Start a `cat` that copies the attach stream to a file.

    It inherits a lock on the file, so whoever can take the lock knows that it has finished.
    """
    os.set_blocking(attached, True)
    with path.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return subprocess.Popen(
            ["cat"], stdin=attached, stdout=file, stderr=subprocess.DEVNULL, start_new_session=True
        )


def wait_for_copy(path: Path) -> None:
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)


class Follower:
    def __init__(self, path: Path, emit: Callable[[int, bytes], None]) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._file = path.open("rb", buffering=0)
        self._emit = emit
        self._unread = bytearray()
        self._changes = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._changes < 0 or libc.inotify_add_watch(self._changes, os.fsencode(path), _IN_MODIFY) < 0:
            self.close()
            raise MeshError(f"cannot watch the job's output: {os.strerror(ctypes.get_errno())}")

    async def catch_up(self) -> None:
        """Emit all new output. Each Docker frame is one piece, so a second reading gives the same pieces."""
        while data := self._file.read(limits.CHUNK_BYTES):
            self._unread += data
            for stream, piece in take_frames(self._unread):
                self._emit(stream, piece)
            await trio.lowlevel.checkpoint()

    async def follow(self) -> None:
        while True:
            await self.catch_up()
            await trio.lowlevel.wait_readable(self._changes)
            os.read(self._changes, 65_536)

    def close(self) -> None:
        self._file.close()
        with suppress(OSError):
            os.close(self._changes)
