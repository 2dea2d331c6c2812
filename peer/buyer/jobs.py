"""Jobs, in memory while they are live and in SQLite for good."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import trio

from meshpeer.ledger.database import Database
from meshpeer.peer.bell import Bell
from meshpeer.peer.buyer.spec import JobSpec
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.transfer.exchange import Progress
from meshpeer.protocol.codec import pack
from meshpeer.protocol.errors import FileError, InputError, MeshError, NotFound
from meshpeer.protocol.log_frames import EVENT
from meshpeer.protocol.manifest import Manifest, unpack_manifest

State = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
Role = Literal["inputs", "outputs", "checkpoint"]

PROGRESS_EVERY_S = 0.2

MIGRATIONS = [
    [
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY, spec TEXT NOT NULL, has_secrets INTEGER NOT NULL, state TEXT NOT NULL,
            exit_code INTEGER, reason TEXT, created_ms INTEGER NOT NULL, ended_ms INTEGER,
            cancelling INTEGER NOT NULL DEFAULT 0)""",
        "CREATE INDEX live_jobs ON jobs (id) WHERE ended_ms IS NULL",
        "CREATE TABLE manifests (job TEXT, role TEXT, manifest BLOB NOT NULL, PRIMARY KEY (job, role))",
    ],
    ["ALTER TABLE jobs ADD checkpoint_ms INTEGER", "ALTER TABLE jobs ADD checkpoint_bytes INTEGER"],
]


class Interrupted(MeshError):
    """The user cancelled the job."""


@dataclass
class Job:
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


@dataclass
class LiveJob:
    job: Job
    log: JobLog
    inputs: Manifest | None = None
    prepared: trio.Event = field(default_factory=trio.Event)  # the user may leave now
    ended: trio.Event = field(default_factory=trio.Event)
    held_back: tuple[str, str] | None = None  # why it is paused for money, and what would help
    path: str | None = None
    nudges: int = 0
    nudged: Bell = field(default_factory=Bell)
    _untold: list[bytes] = field(default_factory=list)
    _waiting: trio.CancelScope | None = None

    def tell(self, event: str, message: str | None = None, **fields: object) -> None:
        """On a full disk it waits, and is written before anything that follows it."""
        if not (self._untold and event == "progress"):
            self._untold.append(json.dumps({"event": event, "message": message, **fields}).encode())
        with suppress(FileError):
            self._catch_up()

    def _catch_up(self) -> None:
        while self._untold:
            self.log.append(EVENT, self._untold[0])
            del self._untold[0]

    def record(self, stream: int, data: bytes) -> None:
        self._catch_up()
        self.log.append(stream, data)

    def progress(self, verb: str) -> Progress:
        told_at = -PROGRESS_EVERY_S

        def report(done: int, total: int) -> None:
            nonlocal told_at
            if done == total or trio.current_time() - told_at >= PROGRESS_EVERY_S:
                told_at = trio.current_time()
                self.tell("progress", verb=verb, done=done, total=total)

        return report

    def nudge(self) -> None:
        """Have the running attempt think again about what it may spend."""
        self.nudges += 1
        self.nudged.ring()

    def cancel(self) -> None:
        self.job.cancelling = True
        self.nudge()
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


class JobStore:
    def __init__(self, db: Database) -> None:
        db.migrate("jobs", MIGRATIONS)
        self._db = db

    def add(self, job: Job) -> None:
        self._db.write(
            "INSERT INTO jobs (id, spec, has_secrets, state, created_ms) VALUES (?, ?, ?, ?, ?)",
            *(job.id, job.spec.model_dump_json(), job.has_secrets, job.state, job.created_ms),
        )

    def save(self, job: Job) -> None:
        self._db.write(
            "UPDATE jobs SET state = ?, exit_code = ?, reason = ?, ended_ms = ?, cancelling = ?, "
            "checkpoint_ms = ?, checkpoint_bytes = ? WHERE id = ?",
            *(job.state, job.exit_code, job.reason, job.ended_ms, job.cancelling),
            *(job.checkpoint_ms, job.checkpoint_bytes, job.id),
        )

    def save_spec(self, job: Job) -> None:
        self._db.write("UPDATE jobs SET spec = ? WHERE id = ?", job.spec.model_dump_json(), job.id)

    def has(self, job: str) -> bool:
        return self._db.one("SELECT 1 FROM jobs WHERE id = ?", job) is not None

    def find(self, prefix: str) -> Job:
        """By its id, or by the start of it."""
        rows = self._db.all("SELECT * FROM jobs WHERE id >= ? AND id < ? LIMIT 2", prefix, prefix + "~")
        if not rows or not prefix:
            raise NotFound(f"There is no job {prefix!r:.40} on this network. `meshctl ps` lists them.")
        if len(rows) > 1 and rows[0]["id"] != prefix:
            raise InputError(f"More than one job starts with {prefix!r}. Give more of the id.")
        return _job(rows[0])

    def unfinished(self) -> list[Job]:
        rows = self._db.all("SELECT rowid, * FROM jobs WHERE ended_ms IS NULL")
        return [_job(row) for row in sorted(rows, key=lambda row: row["rowid"])]

    def recent(self, limit: int) -> list[Job]:
        """Newest first: the last `limit`, and any older ones that are still live."""
        jobs = [_job(row) for row in self._db.all("SELECT * FROM jobs ORDER BY rowid DESC LIMIT ?", limit)]
        shown = {job.id for job in jobs}
        return jobs + [job for job in reversed(self.unfinished()) if job.id not in shown]

    def save_manifest(self, job: str, role: Role, manifest: Manifest) -> None:
        self._db.write("INSERT OR REPLACE INTO manifests VALUES (?, ?, ?)", job, role, pack(manifest))

    def drop_manifest(self, job: str, role: Role) -> None:
        self._db.write("DELETE FROM manifests WHERE job = ? AND role = ?", job, role)

    def manifest(self, job: str, role: Role) -> Manifest | None:
        row = self._db.one("SELECT manifest FROM manifests WHERE job = ? AND role = ?", job, role)
        return unpack_manifest(row["manifest"]) if row else None


def _job(row: Any) -> Job:
    return Job(
        id=row["id"],
        spec=JobSpec.model_construct(**json.loads(row["spec"])),  # later, stricter rules must not hide it
        has_secrets=bool(row["has_secrets"]),
        created_ms=row["created_ms"],
        state=row["state"],
        exit_code=row["exit_code"],
        reason=row["reason"],
        ended_ms=row["ended_ms"],
        cancelling=bool(row["cancelling"]),
        checkpoint_ms=row["checkpoint_ms"],
        checkpoint_bytes=row["checkpoint_bytes"],
    )
