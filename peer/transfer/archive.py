"""Packing the outputs that no manifest can name into one file that it can. Blocking.

Use this only for a job that has ended, since tarfile opens files by their paths.
"""

import os
import shutil
import tarfile
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path

from meshpeer.peer.folders.selection import Place
from meshpeer.peer.transfer.confine import Confined
from meshpeer.peer.transfer.listing import walk_place
from meshpeer.peer.transfer.store import take_in
from meshpeer.protocol import limits
from meshpeer.protocol.manifest import REST_ARCHIVE, Entry

MOST_BYTES = 10 * limits.GIB  # the host is not paid for this work; half of the free disk is a limit too


def archive_rest(root: Path, skip: Collection[bytes], to: Path, check: Callable[[], None]) -> Entry | None:
    """Pack the files that no manifest can name into an archive in the folder `to`.

    Returns the archive's entry, or None if nothing was packed.
    """
    with closing(Confined(root)) as folder:
        paths = walk_place(folder, Place(root), skip, check).unsendable
    room_bytes = min(MOST_BYTES, shutil.disk_usage(to).free // 2)

    def if_room(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        nonlocal room_bytes
        check()
        if member.size + 4 * tarfile.BLOCKSIZE > room_bytes:
            return None
        room_bytes -= member.size + 4 * tarfile.BLOCKSIZE
        return member

    path = to / REST_ARCHIVE.decode()
    if not paths or os.path.lexists(path):
        return None
    with path.open("x+b") as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name in map(os.fsdecode, paths):
                with suppress(OSError, RecursionError):  # a note still names what is left out
                    archive.add(root / name, name, filter=if_room)
            is_empty = not archive.getmembers()
        size = file.tell()
        file.flush()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        size, digest = take_in(file.fileno(), size, None, check)
    if is_empty:
        path.unlink()
        return None
    return Entry(path=REST_ARCHIVE, kind="file", size=size, digest=digest, private=True)
