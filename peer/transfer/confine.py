"""The one way into a job's folder: a step at a time, never through a link."""

import errno
import os
import stat
from contextlib import suppress
from io import FileIO
from pathlib import Path

from meshpeer.protocol.manifest import check_path

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Confined:
    """Holding each folder open means that one swapped for a link meanwhile leads nowhere."""

    def __init__(self, root: Path, under: bytes = b"") -> None:
        """With `under`, that folder of `root` takes its place."""
        self._root = os.open(root, _FOLDER)
        self._last = (b"", os.dup(self._root))  # manifests list neighbours together
        try:
            inner = self.folder(under)
        except OSError:
            self.close()
            raise
        if under:
            os.dup2(inner, self._root, inheritable=False)
            self._last = (b"", inner)

    def folder(self, path: bytes) -> int:
        """A descriptor, good until the next call."""
        if path != self._last[0]:
            fd = os.dup(self._root)
            for name in check_path(path).split(b"/") if path else ():
                try:
                    inner = os.open(name, _FOLDER, dir_fd=fd)
                except OSError as error:
                    link = error.errno in (errno.ENOTDIR, errno.ELOOP)
                    cause = "a link or a file is in the way" if link else error.strerror
                    raise OSError(error.errno, cause, os.fsdecode(path)) from None
                finally:
                    os.close(fd)
                fd = inner
            os.close(self._last[1])
            self._last = (path, fd)
        return self._last[1]

    def parent(self, path: bytes) -> tuple[int, bytes]:
        folder, _, name = path.rpartition(b"/")
        if name in (b"", b".", b"..") or path[:1] == b"/":
            check_path(path)
        return self.folder(folder), name

    def read(self, path: bytes) -> FileIO:
        return FileIO(self.open(path))

    def open(self, path: bytes) -> int:
        parent, name = self.parent(path)
        # Non-blocking, in case the file has become a pipe.
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.EINVAL, "not a regular file", os.fsdecode(path))
        return fd

    def make_folder(self, path: bytes, private: bool = False) -> None:
        parent, name = self.parent(path)
        with suppress(FileExistsError):
            os.mkdir(name, 0o700 if private else 0o777, dir_fd=parent)
        self.folder(path)

    def close(self) -> None:
        os.close(self._root)
        os.close(self._last[1])
