"""The log of one member of a larger job. What matters to the user is also written to the parent's log."""

from collections.abc import Callable

from meshpeer.peer.buyer.job.events import JobEvents
from meshpeer.peer.buyer.job.hooks import LeaseHooks
from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.job_log import JobLog

ONCE_IN_A_SWEEP = "awarded", "funding", "environment"  # and not once for each of its leases


class MemberEvents(JobEvents):
    def __init__(
        self, log: JobLog, notify_watchers: Callable[[], None], hooks: LeaseHooks, parent: LiveJob
    ) -> None:
        super().__init__(log, notify_watchers)
        self._hooks = hooks
        self._parent = parent

    def emit(self, event: str, message: str | None = None, **fields: object) -> None:
        super().emit(event, message, **fields)
        parent = self._parent.events
        if event == "offline" or (self._hooks.traits.runs_trials and event in ONCE_IN_A_SWEEP):
            if message in parent.reported:
                return
            parent.reported.add(message)
        if message and event != "queued":
            # An "awarded" event marks the start of an attempt, and the parent has no attempts of its own.
            parent.emit("hired" if event == "awarded" else event, f"{self._hooks.label}{message}")
        elif event == "progress" and self._is_first_member:
            parent.emit(event, None, **fields)

    @property
    def _is_first_member(self) -> bool:
        members = self._parent.members
        return bool(members) and members[0].events is self

    def record_output(self, stream: int, data: bytes) -> None:
        if self._hooks.traits.runs_trials:  # each trial's output is read from this log alone
            self._append_output(stream, data)
        else:
            self._parent.events.record_output(stream, data)
            super().record_output(stream, data)

    def record_build_output(self, host: str, stream: int, data: bytes) -> None:
        """Every host builds the same thing, so the parent's log shows only the first."""
        super().record_build_output(host, stream, data)
        parent = self._parent.events
        parent.builder_shown = parent.builder_shown or host
        if parent.builder_shown == host:
            parent.record_build_output(host, stream, data)

    def notify_changed(self) -> None:
        super().notify_changed()
        self._parent.review_requested.notify_all()
