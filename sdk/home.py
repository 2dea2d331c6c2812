"""Where things are under MESHPEER_HOME."""

import fcntl
import os
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.version import VERSION

DAEMONS = ("agent", "provider")
SOCKET_PATH_BYTES = 100  # the kernel's limit is 104 on macOS, and 108 on Linux
WAIT_FOR_PROBES_S = 2  # a probe holds a lock for an instant, unless its process is suspended


def _try_flock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _take_lock(fd: int) -> bool:
    """Lock the file exclusively. Return False at once if another process owns it.

    An owner holds the lock exclusively. `holder` and `wait_for_exit` only probe it, with a shared lock.
    So if a shared lock can be taken, there is no owner, and we wait for the probes to finish.
    """
    deadline = time.monotonic() + WAIT_FOR_PROBES_S
    while not _try_flock(fd, fcntl.LOCK_EX):
        if not _try_flock(fd, fcntl.LOCK_SH) or time.monotonic() > deadline:
            return False
        fcntl.flock(fd, fcntl.LOCK_UN)
        time.sleep(0.002)
    return True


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
        """Return the path of the role's socket. If that would be too long, use a private folder in /tmp."""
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
        """Take the role's lock, and return a descriptor that holds it until it is closed.

        Return None if another process has the lock.
        """
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        fd = os.open(self.path / f"{role}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        if not _take_lock(fd):
            os.close(fd)
            return None
        version = f"{VERSION:<20}" if role in DAEMONS else ""  # a forwarder keeps its URL in that place
        os.pwrite(fd, f"{os.getpid():<10}{version}".encode(), 0)
        return fd

    def _read_lock(self, role: str) -> str:
        """Return the pid and the version that the lock's owner wrote, or nothing if it has no owner."""
        with suppress(FileNotFoundError), open(self.path / f"{role}.lock") as file:
            if not _try_flock(file.fileno(), fcntl.LOCK_SH):
                return file.read()
        return ""

    def holder(self, role: str) -> int | None:
        """Return the pid of the process that has the role's lock, or None if there is none."""
        return int(self._read_lock(role)[:10] or 0) or None  # a new owner may not have written it yet

    def other_version(self, role: str) -> str | None:
        """Return the version of the process that has the role's lock, if it is not ours."""
        text = self._read_lock(role)
        version = text[10:].strip() or "0.4.0 or older"
        return version if text and version != VERSION else None

    def wait_for_exit(self, role: str) -> None:
        with open(self.path / f"{role}.lock") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
