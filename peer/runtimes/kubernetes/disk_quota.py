"""Noticing that a job has filled its disk, before the kubelet evicts its pod and deletes its files."""

import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import trio

from meshpeer.peer.runtimes.kubernetes.writable_root import NOT_OF_THE_IMAGE, walk

POLL_S = 0.1
MEASURE_EVERY_S = 1
BLOCK_BYTES = 512


def _bytes_on_disk(files: Iterable[os.stat_result]) -> int:
    """Count each hard-linked file once. Only the kubelet's limit covers what we cannot read."""
    return BLOCK_BYTES * sum({(info.st_dev, info.st_ino): info.st_blocks for info in files}.values())


class DiskQuota:
    def __init__(
        self, limit_bytes: int, folders: Sequence[Path], skipped: Collection[Path], *, has_writable_root: bool
    ) -> None:
        self._limit_bytes = limit_bytes
        self._folders = folders
        self._skipped = set(map(str, skipped))
        self._has_writable_root = has_writable_root
        self._began_ns = time.time_ns()

    def _files(self) -> Iterator[os.stat_result]:
        for folder in self._folders:
            yield from (info for _, info in walk(str(folder), self._skipped))
        if self._has_writable_root:
            yield from (info for _, info in walk("/", NOT_OF_THE_IMAGE) if info.st_ctime_ns > self._began_ns)

    async def room_bytes(self) -> int:
        used = await trio.to_thread.run_sync(_bytes_on_disk, self._files(), abandon_on_cancel=True)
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
