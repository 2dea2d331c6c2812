"""Keeping caches and kept files within their age and their room. Blocking."""

import os
import shutil
import time
from contextlib import closing, suppress
from pathlib import Path

from meshpeer.peer.transfer.checkout import SPARE
from meshpeer.peer.transfer.pack import PACK, Pack
from meshpeer.peer.transfer.revert import remove
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError

LOW_DISK_SHARE, LOW_DISK_BYTES = 0.1, 10 * limits.GIB  # the disk is low with less free than both


def expire(root: Path, age_s: float) -> bool:
    def is_low() -> bool:
        disk = shutil.disk_usage(root)
        return disk.free < min(LOW_DISK_SHARE * disk.total, LOW_DISK_BYTES)

    for made, folder in sorted((folder.stat().st_mtime, folder) for folder in root.glob("*")):
        if made > time.time() - age_s and not is_low():
            return True
        remove(folder)
    return False


def prune(stores: Path, unused_s: float, quota_bytes: int) -> None:
    """Spares go first, and then what was used the longest ago."""
    found = []  # as little as will do for each, since a cache may hold millions
    for folder, _, names in os.walk(stores):
        for name in names:
            with suppress(FileNotFoundError, FileError):
                if name == PACK:
                    with closing(Pack(folder)) as pack:
                        found += [(True, float(used), size, folder, name) for used, size in pack.ages()]
                elif not name.startswith(PACK):  # as its journal does
                    info = os.stat(f"{folder}/{name}")
                    size = max(info.st_size, 4096)  # a small file takes a whole block
                    found.append((not name.endswith(SPARE), info.st_mtime, size, folder, name))
    found.sort(reverse=True)
    horizon, kept, packs = time.time() - unused_s, 0, dict[str, float]()
    for _, used, size, folder, name in found:
        kept += size * (used >= horizon)
        if used >= horizon and kept <= quota_bytes:
            continue
        if name == PACK:
            packs.setdefault(folder, used)
            continue
        with suppress(FileNotFoundError):
            if os.stat(path := f"{folder}/{name}").st_mtime == used:
                os.unlink(path)
    for folder, used in packs.items():
        with closing(Pack(folder)) as pack:
            pack.drop_until(used)
