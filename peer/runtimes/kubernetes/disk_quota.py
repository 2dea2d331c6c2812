"""Noticing that a job has filled its disk, before the kubelet evicts its pod and deletes its files."""

import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import trio

POLL_S = 0.1
MEASURE_EVERY_S = 1
BLOCK_BYTES = 512


def used_bytes(folders: Sequence[Path], skipped: Collection[Path] = ()) -> int:
    """Measure the folders' space on disk. Only the kubelet's limit covers what we cannot read."""
    pending = list(map(str, folders))
    skipped_paths = set(map(str, skipped))
    total = 0
    linked = set[int]()  # the inodes of hard-linked files that are already counted
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with suppress(OSError):  # the job has just removed it
                    info = entry.stat(follow_symlinks=False)
                    if entry.path in skipped_paths or info.st_ino in linked:
                        continue
                    total += info.st_blocks * BLOCK_BYTES
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif info.st_nlink > 1:
                        linked.add(info.st_ino)
    return total


class DiskQuota:
    def __init__(self, limit_bytes: int, folders: Sequence[Path], skipped: Collection[Path] = ()) -> None:
        self._limit_bytes = limit_bytes
        self._folders = folders
        self._skipped = skipped

    async def room_bytes(self) -> int:
        used = await trio.to_thread.run_sync(used_bytes, self._folders, self._skipped, abandon_on_cancel=True)
        return self._limit_bytes - used

    def _node_used_bytes(self) -> int:
        return shutil.disk_usage(self._folders[0]).used

    async def until_full(self) -> None:
        """Return once the folders have reached the limit.

        Measuring takes at most a tenth of the time. It is done early if the node's disk usage grows by as
        much as the room that was left.
        """
        room_bytes = self._limit_bytes
        rest_s = float(MEASURE_EVERY_S)
        node_used_bytes = self._node_used_bytes()
        while room_bytes > 0:
            with trio.move_on_after(rest_s):
                await trio.sleep(POLL_S)
                while self._node_used_bytes() - node_used_bytes < room_bytes:
                    await trio.sleep(POLL_S)
            began = trio.current_time()
            node_used_bytes = self._node_used_bytes()
            room_bytes = await self.room_bytes()
            rest_s = max(MEASURE_EVERY_S, 10 * (trio.current_time() - began))
