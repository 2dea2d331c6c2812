"""A job, and what the agent holds of it while it is live."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

import trio
from pydantic import BaseModel

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.market.job_state import Event, MoneyPause, State, step
from meshpeer.peer.buyer.job.progress import share_done
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.transfer.folder_sync import Progress
from meshpeer.protocol.errors import FileError, MeshError
from meshpeer.protocol.leases import Ending, Kept
from meshpeer.protocol.log_frames import EVENT
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.roles import ROLES, Role, RoleTraits

FailureCause = Literal["no_host", "hosts", "budget", "timeout"]  # the mesh could not finish a job

PROGRESS_EVERY_S = 0.2
ROUTINE = "awarded", "funding", "offline"  # a sweep says these once, not for each lease


class Interrupted(MeshError):
    """The user cancelled the job."""


class Stopped(MeshError):
    def __init__(self, cause: FailureCause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Outside(BaseModel):
    """A machine on the user's own cloud account."""

    cloud: str
    region: str | None
    instance: str | None
    gpus: str
    rate: int  # for an hour, by SkyPilot's catalogue
    name: str = ""  # SkyPilot's
    started_ms: int = 0
    launched: bool = False
    ended_ms: int | None = None

    def describe(self) -> str:
        return f"{self.cloud} ({self.gpus})"


@dataclass
class Job:
    """One with several leases at once has a member for each: jobs named ID-1, ID-2 and so on."""

    id: str
    spec: JobSpec
    has_secrets: bool
    created_ms: int
    state: State = "queued"
    exit_code: int | None = None
    reason: str | None = None
    ended_ms: int | None = None
    cancelling: bool = False
    checkpoint_ms: int | None = None  # when the one that we hold was copied
    checkpoint_bytes: int | None = None
    cause: FailureCause | None = None
    url: str | None = None
    owner: str | None = None  # the name of the token that submitted it
    cost: int | None = None  # once it has ended, for its owner's credit
    outside: Outside | None = None
    excused: int = 0  # attempts that used no retry
    earlier_ms: int | None = None  # when the snapshot before the last was copied
    fell_back: bool = False  # to the earlier snapshot, with no new save since
    checkpoint_problem: str | None = None  # why there is no newer copy
    kept: list[Kept] = field(default_factory=list)  # on its hosts, once it has ended
    last_event: Event | None = field(default=None, compare=False)  # since the agent started

    def transition(self, event: Event, reason: str | None = None) -> None:
        """Move the job to its next state. Nothing else changes `state`."""
        self.state = step(self.state, event)
        self.reason, self.last_event = reason, event

    @property
    def root(self) -> str:
        return self.id.partition("-")[0]


class Workload:
    """The hooks by which a job's attempts serve something larger. A plain job's do nothing."""

    role: Role = "job"
    label = ""  # in its parent's news
    awarded: tuple[LeaseTerms, Link] | None = None  # for a node, which holds no auction of its own

    @property
    def traits(self) -> RoleTraits:
        return ROLES[self.role]

    def excluded_hosts(self) -> Collection[str]:
        return ()

    def pause_for_others(self) -> MoneyPause | None:
        """Why it should pause though it has money itself."""
        return None

    async def wait_for_start(self, link: Link) -> None:
        """The host has all that it needs. Returns when the job may start."""

    def on_attempt_start(self, terms: LeaseTerms) -> None:
        """An attempt begins, or is taken up."""

    def on_output(self, stream: int, data: bytes, end: int) -> None:
        """Each frame of the attempt's output, with the offset that follows it in the log."""

    def check_receipt(self, billed_ms: int) -> None:
        """Before a receipt is paid. Raises Breach if it should not be."""

    async def while_running(self, link: Link) -> None:
        """While the job runs, once for each link."""
        await trio.sleep_forever()

    async def on_exit(self, ending: Ending) -> None:
        """The job has ended, and the host still has its folder."""

    def on_attempt_end(self) -> None:
        """The attempt is over."""


@dataclass(eq=False)
class LiveJob:
    job: Job
    log: JobLog
    workload: Workload = field(default_factory=Workload)
    parent: "LiveJob | None" = None
    members: list["LiveJob"] = field(default_factory=list)  # those that have not ended
    terms: LeaseTerms | None = None  # of the attempt in hand
    inputs: Manifest | None = None
    changed: Callable[[str], None] = lambda job: None  # told the id of each job that has news
    share_done: float | None = None
    warned: set[object] = field(default_factory=set)
    prepared: trio.Event = field(default_factory=trio.Event)  # the user may leave now
    ended: trio.Event = field(default_factory=trio.Event)
    pause: MoneyPause | None = None
    own_pause: MoneyPause | None = None  # the same, unless it is paused only because another node is
    path: str | None = None
    review_requests: int = 0
    review_requested: Notifier = field(default_factory=Notifier)
    _unwritten_events: list[bytes] = field(default_factory=list)
    _waiting: trio.CancelScope | None = None

    def emit_event(self, event: str, message: str | None = None, **fields: object) -> None:
        """On a full disk it waits, and is written before anything that follows it."""
        if not (self._unwritten_events and event == "progress"):
            self._unwritten_events.append(json.dumps({"event": event, "message": message, **fields}).encode())
        with suppress(FileError):
            self._catch_up()
        if self.parent and (event == "offline" or (self.workload.traits.runs_trials and event in ROUTINE)):
            if message in self.parent.warned:
                return self.notify_changed()
            self.parent.warned.add(message)
        if self.parent and message and event != "queued":
            self.parent.emit_event(
                "hired" if event == "awarded" else event, f"{self.workload.label}{message}"
            )
        elif self.parent and event == "progress" and self.parent.members[:1] == [self]:
            self.parent.emit_event(event, None, **fields)
        return self.notify_changed()

    def notify_changed(self) -> None:
        """Its state has changed."""
        self.log.grown.notify_all()
        self.changed(self.job.root)
        if self.parent:
            self.parent.review_requested.notify_all()

    def _catch_up(self) -> None:
        while self._unwritten_events:
            self.log.append(EVENT, self._unwritten_events[0])
            del self._unwritten_events[0]

    def record(self, stream: int, data: bytes) -> None:
        if self.parent and not self.workload.traits.runs_trials:
            self.parent.record(stream, data)
        self._catch_up()
        self.log.append(stream, data)
        if not self.workload.traits.runs_trials and (share := share_done(data)) not in (
            None,
            self.share_done,
        ):
            self.share_done = share
            self.changed(self.job.root)

    def progress(self, verb: str) -> Progress:
        reported_at = -PROGRESS_EVERY_S

        def report(done: int, total: int) -> None:
            nonlocal reported_at
            if done == total or trio.current_time() - reported_at >= PROGRESS_EVERY_S:
                reported_at = trio.current_time()
                self.emit_event("progress", verb=verb, done=done, total=total)

        return report

    def request_review(self) -> None:
        """Have the running attempt think again about what it may spend."""
        self.review_requests += 1
        self.changed(self.job.root)
        self.review_requested.notify_all()

    def cancel(self) -> None:
        self.job.cancelling = True
        self.request_review()
        if self._waiting:
            self._waiting.cancel()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For phases in which nothing runs or is owed, and a cancel can simply walk away."""
        if not self.job.cancelling:
            with trio.CancelScope() as self._waiting:
                yield
            if not self._waiting.cancelled_caught:
                return
        raise Interrupted("cancelled")
