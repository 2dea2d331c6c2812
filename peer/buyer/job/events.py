"""Writing a job's log: its output, and the events that tell the user what the agent is doing."""

import json
from collections.abc import Callable
from contextlib import suppress

import trio

from meshpeer.peer.buyer.job.progress import share_done
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.transfer.folder_sync import Progress
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.log_frames import EVENT

PROGRESS_EVERY_S = 0.2


class JobEvents:
    def __init__(self, log: JobLog, notify_watchers: Callable[[], None]) -> None:
        self.share_done: float | None = None  # by what the job has printed
        self.reported: set[object] = set()  # what its members have told the user, and need not repeat
        self.builder_shown: str | None = None  # of a group's hosts, the one whose build is in this log
        self._log = log
        self.notify_watchers = notify_watchers
        self._unwritten: list[bytes] = []

    def emit(self, event: str, message: str | None = None, **fields: object) -> None:
        """Add an event to the log. On a full disk it is kept, and written before anything that follows."""
        if not (self._unwritten and event == "progress"):
            self._unwritten.append(json.dumps({"event": event, "message": message, **fields}).encode())
        with suppress(FileError):
            self._write_events()
        self.notify_changed()

    def record_output(self, stream: int, data: bytes) -> None:
        self._append_output(stream, data)
        share = share_done(data)
        if share not in (None, self.share_done):
            self.share_done = share
            self.notify_watchers()

    def record_build_output(self, host: str, stream: int, data: bytes) -> None:
        self._append_output(stream, data)

    def notify_changed(self) -> None:
        """Wake those who follow the job, since its state may have changed."""
        self._log.grown.notify_all()
        self.notify_watchers()

    def progress(self, verb: str) -> Progress:
        """Return a callback that reports a transfer's progress, a few times a second at most."""
        reported_at = -PROGRESS_EVERY_S

        def report(done: int, total: int) -> None:
            nonlocal reported_at
            if done == total or trio.current_time() - reported_at >= PROGRESS_EVERY_S:
                reported_at = trio.current_time()
                self.emit("progress", verb=verb, done=done, total=total)

        return report

    def _append_output(self, stream: int, data: bytes) -> None:
        self._write_events()
        self._log.append(stream, data)

    def _write_events(self) -> None:
        while self._unwritten:
            self._log.append(EVENT, self._unwritten[0])
            del self._unwritten[0]
