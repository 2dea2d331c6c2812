"""Whether a folder that a running job writes to is at rest."""

import fcntl
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from blake3 import blake3

from meshpeer.peer.transfer.confine import Confined
from meshpeer.peer.transfer.scan import sendable
from meshpeer.peer.world import Look
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError


def look(root: Path, known: bytes) -> Look:
    mark, files, size = blake3(), [], 0
    with closing(Confined(root)) as folder:
        for count, (path, info) in enumerate(_walk(folder, b"")):
            if count >= limits.MANIFEST_ENTRIES:
                raise FileError(f"The folder has over {limits.MANIFEST_ENTRIES:,} files.")
            mark.update(b"%s\0%d %d %d\0" % (path, info.st_ino, info.st_size, info.st_ctime_ns))
            if stat.S_ISREG(info.st_mode):
                files.append(path)
                size += info.st_size
        writing = next((p for p in files if _has_writer(folder, p)), None) if mark.digest() != known else None
    return Look(
        mark.digest() if files else b"", writing.decode(errors="replace") if writing else None, size=size
    )


def _walk(root: Confined, folder: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    fd, prefix, children = root.folder(folder), folder + b"/" if folder else b"", []
    for name in sorted(map(os.fsencode, os.listdir(fd))):
        with suppress(FileNotFoundError):
            children.append((prefix + name, os.lstat(name, dir_fd=fd)))
    for path, info in children:
        yield sendable(path), info
        if stat.S_ISDIR(info.st_mode):
            yield from _walk(root, path)


def _has_writer(root: Confined, path: bytes) -> bool:
    """Linux refuses a read lease on a file that any process, in any container, has open for writing."""
    try:
        with root.read(path) as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's SIGIO would end us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except (OSError, AttributeError):  # it is gone, or this file system or platform has no leases
        pass
    return False
