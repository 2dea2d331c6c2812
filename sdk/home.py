"""Where things are under MESHPEER_HOME."""

import fcntl
import os
import stat
import sys
from pathlib import Path

from meshpeer.protocol.errors import MeshError

SOCKET_PATH_BYTES = 100  # the kernel's limit is 104 on macOS, and 108 on Linux


def _default() -> str:
    if sys.platform == "darwin":
        return "~/Library/Application Support/meshpeer"
    return os.path.join(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "meshpeer")


class Home:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or os.environ.get("MESHPEER_HOME") or _default()).expanduser().resolve()
        self.network_file = self.path / "network.toml"
        self.buyer_file = self.path / "meshctl.toml"
        self.provider_file = self.path / "meshpeer.toml"
        self.remote_file = self.path / "remote-agent"
        self.drain_flag = self.path / "draining"

    def socket(self, role: str) -> Path:
        path = self.path / f"{role}.sock"
        if len(os.fsencode(path)) <= SOCKET_PATH_BYTES:
            return path
        from hashlib import sha256

        short = Path(f"/tmp/meshpeer-{os.getuid()}")
        short.mkdir(0o700, exist_ok=True)
        info = short.lstat()
        if info.st_uid != os.getuid() or info.st_mode & 0o077 or not stat.S_ISDIR(info.st_mode):
            raise MeshError(f"{short} is not private to you. Remove it, or use a shorter MESHPEER_HOME.")
        return short / f"{sha256(os.fsencode(path)).hexdigest()[:24]}.sock"

    def lock(self, role: str) -> int | None:
        """A descriptor that holds the role's lock until it is closed, or None if another process has it."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        fd = os.open(self.path / f"{role}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        os.pwrite(fd, f"{os.getpid():<10}".encode(), 0)
        return fd

    def holder(self, role: str) -> int | None:
        """The pid of the process that has the role's lock."""
        try:
            with open(self.path / f"{role}.lock") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return int(file.read(10) or 0) or None
        except FileNotFoundError:
            pass
        return None

    def wait_for_exit(self, role: str) -> None:
        with open(self.path / f"{role}.lock") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
