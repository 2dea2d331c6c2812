"""Keeping caches and kept files within their limits of age and size. Blocking."""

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

# The disk is low when its free space is below both of these.
LOW_DISK_SHARE = 0.1
LOW_DISK_BYTES = 10 * limits.GIB

# A file, or the rows of a pack that were last used at one time. The fields are: False for a spare, the time
# of last use, the size, the folder and the name. It is a plain tuple, since a cache may hold millions.
_Item = tuple[bool, float, int, str, str]


def expire(root: Path, age_s: float) -> bool:
    def is_low() -> bool:
        disk = shutil.disk_usage(root)
        return disk.free < min(LOW_DISK_SHARE * disk.total, LOW_DISK_BYTES)

    for made, folder in sorted((folder.stat().st_mtime, folder) for folder in root.glob("*")):
        if made > time.time() - age_s and not is_low():
            return True
        remove(folder)
    return False


def _list_items(stores: Path) -> list[_Item]:
    found: list[_Item] = []
    for folder, _, names in os.walk(stores):
        for name in names:
            with suppress(FileNotFoundError, FileError):
                if name == PACK:
                    with closing(Pack(folder)) as pack:
                        found += [(True, float(used), size, folder, name) for used, size in pack.ages()]
                elif not name.startswith(PACK):  # skip the pack's journal
                    info = os.stat(f"{folder}/{name}")
                    size = max(info.st_size, 4096)  # a small file takes a whole block
                    found.append((not name.endswith(SPARE), info.st_mtime, size, folder, name))
    return found


def prune(stores: Path, unused_s: float, quota_bytes: int) -> None:
    """Drop what was unused for `unused_s`, and then more until the rest fits in the quota.

    To fit the quota, spares go first, and then what was least recently used.
    """
    found = _list_items(stores)
    found.sort(reverse=True)
    horizon = time.time() - unused_s
    recent_bytes = 0
    packs: dict[str, float] = {}  # by folder, the latest time of use that is to be dropped
    for _, used, size, folder, name in found:
        if used >= horizon:
            recent_bytes += size
            if recent_bytes <= quota_bytes:
                continue
        if name == PACK:
            packs.setdefault(folder, used)
            continue
        path = f"{folder}/{name}"
        with suppress(FileNotFoundError):
            if os.stat(path).st_mtime == used:  # it was not used meanwhile
                os.unlink(path)
    for folder, used in packs.items():
        with closing(Pack(folder)) as pack:
            pack.drop_until(used)
