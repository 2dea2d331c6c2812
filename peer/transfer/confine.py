"""The only way to open what is in a job's folder: one path component at a time, and never through a link."""

import errno
import os
import stat
from contextlib import suppress
from io import FileIO
from pathlib import Path

from meshpeer.protocol.manifest import check_path

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Confined:
    """Opens paths within a folder.

    It holds each folder open on the way, so swapping one for a link meanwhile has no effect.
    """

    def __init__(self, root: Path, under: bytes = b"") -> None:
        """Open `root`. With `under`, that folder of `root` is the root instead."""
        self._root = os.open(root, _FOLDER)
        # The last folder stays open, since a manifest lists the files of one folder together.
        self._last_path = b""
        self._last_fd = os.dup(self._root)
        try:
            inner = self.folder(under)
        except BaseException:
            self.close()
            raise
        if under:
            os.dup2(inner, self._root, inheritable=False)
            self._last_path = b""
            self._last_fd = inner

    def folder(self, path: bytes) -> int:
        """Return a folder's descriptor, which is valid until the next call."""
        if path != self._last_path:
            names = check_path(path).split(b"/") if path else []
            fd = os.dup(self._root)
            for name in names:
                try:
                    inner = os.open(name, _FOLDER, dir_fd=fd)
                except OSError as error:
                    link = error.errno in (errno.ENOTDIR, errno.ELOOP)
                    cause = "a link or a file is in the way" if link else error.strerror
                    raise OSError(error.errno, cause, os.fsdecode(path)) from None
                finally:
                    os.close(fd)
                fd = inner
            os.close(self._last_fd)
            self._last_path = path
            self._last_fd = fd
        return self._last_fd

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
        os.close(self._last_fd)
