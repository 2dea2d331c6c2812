"""Showing a job's log: its bytes as they are, and the agent's news on stderr."""

import os
import select
import sys
from collections.abc import Iterable
from typing import Any

from meshpeer.cli.buyer.sweep_progress import SweepProgress
from meshpeer.cli.render import note
from meshpeer.protocol.text import format_bytes
from meshpeer.sdk import Event, Output

STDOUT_FD, STDERR_FD = 1, 2
ALWAYS_SHOWN = ("left_out", "retrying", "offline", "warning", "paused", "resumed", "reused")


class TransferBar:
    def __init__(self) -> None:
        self._bar: Any = None

    def show(self, verb: str, done: int, total: int) -> None:
        if done == total:
            self.close()
            note(f"{verb} {format_bytes(total)}" if total else f"{verb} 0 B: no new contents")
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        elif done and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
            self._bar = progress.Progress(
                verb, *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
            )
            self._bar.add_task("", total=total, completed=done)
            self._bar.start()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def write_all(fd: int, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        try:
            unwritten = unwritten[os.write(fd, unwritten) :]
        except BlockingIOError:  # some parents hand down a non-blocking pipe
            select.select([], [fd], [])


def show_log(
    log: Iterable[Output | Event], *, news: bool, stdout_fd: int = STDOUT_FD
) -> dict[str, Any] | None:
    """Returns the job's final status, if the log reaches it."""
    bar, progress_table, status, mid_line = TransferBar(), SweepProgress(), None, False
    shared_terminal = os.isatty(stdout_fd) and os.isatty(STDERR_FD)
    try:
        for item in log:
            if isinstance(item, Output):
                fd = stdout_fd if item.stream == "stdout" else STDERR_FD
                write_all(fd, item.data)
                if fd == STDERR_FD or shared_terminal:
                    mid_line = not item.data.endswith(b"\n")
                continue
            if mid_line and news:
                write_all(STDERR_FD, b"\n")
                mid_line = False
            if item.name == "ended":
                status = item.fields["job"]
            elif item.name == "trials" and news:
                bar.close()
                progress_table.show(item.fields)
            elif progress_table.is_up and item.name not in (*ALWAYS_SHOWN, "queued", "kept"):
                continue  # the news of each lease would bury the table
            elif item.name == "progress" and news:
                bar.show(**item.fields)
            elif item.message and (news or item.name in ALWAYS_SHOWN):
                bar.close()
                note(item.message)
    finally:
        bar.close()
        progress_table.close()
    return status
