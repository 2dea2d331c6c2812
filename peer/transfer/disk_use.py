"""How much room a disk has, and how much of it a folder takes."""

import shutil
from contextlib import suppress
from pathlib import Path

import trio

from meshpeer.peer.interfaces.files import Space
from meshpeer.protocol.errors import FileError


def disk_space(folder: Path) -> Space:
    """If the folder is missing, or closed to us as Docker's may be, ask the nearest one above it."""
    for each in (folder, *folder.parents):
        with suppress(OSError):
            disk = shutil.disk_usage(each)
            return Space(disk.free, disk.total)
    raise FileError(f"Cannot measure the disk of {folder}.")


async def folder_bytes(folder: Path) -> int:
    command = ["du", "-sk", str(folder)]
    done = await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)
    return 1024 * int(done.stdout.partition(b"\t")[0] or 0)
