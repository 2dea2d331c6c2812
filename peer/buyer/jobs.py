"""Jobs, in memory while they are live and in SQLite for good."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import trio

from meshpeer.ledger.database import Database
from meshpeer.ledger.receipts import Deal
from meshpeer.peer.bell import Bell
from meshpeer.peer.buyer.spec import JobSpec
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.link import Link
from meshpeer.peer.transfer.exchange import Progress
from meshpeer.protocol.codec import pack
from meshpeer.protocol.deals import Ending, Role
from meshpeer.protocol.errors import FileError, InputError, MeshError, NotFound
from meshpeer.protocol.log_frames import EVENT
from meshpeer.protocol.manifest import Manifest, unpack_manifest

State = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
Folder = Literal["inputs", "outputs", "checkpoint"]
Why = Literal["no_host", "hosts", "budget", "timeout"]  # the mesh could not finish a job

PROGRESS_EVERY_S = 0.2
ROUTINE = "awarded", "funding", "offline"  # a sweep says these once, not for each lease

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
    ["ALTER TABLE jobs ADD cause TEXT", "ALTER TABLE jobs ADD url TEXT"],
]


class Interrupted(MeshError):
    """The user cancelled the job."""


class Stopped(MeshError):
    def __init__(self, cause: Why, message: str) -> None:
        super().__init__(message)
        self.cause = cause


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
    cause: Why | None = None
    url: str | None = None

    @property
    def root(self) -> str:
        return self.id.partition("-")[0]


class Part:
    """The hooks by which a job's attempts serve something larger. A plain job's do nothing."""

    role: Role = "job"
    label = ""  # in its parent's news
    hired: tuple[Deal, Link] | None = None  # for a node, which never hires by itself

    def shuns(self) -> Collection[str]:
        return ()

    def held_up(self) -> tuple[str, str] | None:
        """Why it should pause though it has money, and what would help."""
        return None

    async def muster(self, link: Link) -> None:
        """The host has all that it needs. Returns when the job may start."""

    def enter(self, deal: Deal) -> None:
        """An attempt begins, or is taken up."""

    def hear(self, stream: int, data: bytes, end: int) -> None:
        """Each frame of the attempt's output, with the offset that follows it in the log."""

    def mind(self, billed_ms: int) -> None:
        """Before a receipt is paid. Raises Breach if it should not be."""

    async def accompany(self, link: Link) -> None:
        """While the job runs, once for each link."""
        await trio.sleep_forever()

    async def wind_up(self, ending: Ending) -> None:
        """The job has ended, and the host still has its folder."""

    def leave(self) -> None:
        """The attempt is over."""


@dataclass(eq=False)
class LiveJob:
    job: Job
    log: JobLog
    part: Part = field(default_factory=Part)
    parent: "LiveJob | None" = None
    members: list["LiveJob"] = field(default_factory=list)  # those that have not ended
    deal: Deal | None = None  # of the attempt in hand
    inputs: Manifest | None = None
    short: tuple[str, str] | None = None  # as `held_back`, where the lack is its own
    warned: set[object] = field(default_factory=set)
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
        if self.parent and self.part.role == "trials" and event in ROUTINE:
            if message in self.parent.warned:
                return self.stir()
            self.parent.warned.add(message)
        if self.parent and message and event != "queued":
            self.parent.tell("hired" if event == "awarded" else event, f"{self.part.label}{message}")
        elif self.parent and event == "progress" and self.parent.members[:1] == [self]:
            self.parent.tell(event, None, **fields)
        return self.stir()

    def stir(self) -> None:
        """Its state has changed."""
        self.log.grown.ring()
        if self.parent:
            self.parent.nudged.ring()

    def _catch_up(self) -> None:
        while self._untold:
            self.log.append(EVENT, self._untold[0])
            del self._untold[0]

    def record(self, stream: int, data: bytes) -> None:
        if self.parent and self.part.role != "trials":
            self.parent.record(stream, data)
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
            "checkpoint_ms = ?, checkpoint_bytes = ?, cause = ?, url = ? WHERE id = ?",
            *(job.state, job.exit_code, job.reason, job.ended_ms, job.cancelling),
            *(job.checkpoint_ms, job.checkpoint_bytes, job.cause, job.url, job.id),
        )

    def save_spec(self, job: Job) -> None:
        self._db.write("UPDATE jobs SET spec = ? WHERE id = ?", job.spec.model_dump_json(), job.id)

    def has(self, job: str) -> bool:
        return self._db.one("SELECT 1 FROM jobs WHERE id = ?", job) is not None

    def find(self, prefix: str) -> Job:
        """By its id, or by the start of it."""
        sql = """SELECT * FROM jobs WHERE id >= ? AND id < ? AND (instr(id, '-') = 0 OR id = ?)
            ORDER BY id LIMIT 2"""
        rows = self._db.all(sql, prefix, prefix + "~", prefix)
        if not rows or not prefix:
            raise NotFound(f"There is no job {prefix!r:.40} on this network. `meshctl ps` lists them.")
        if len(rows) > 1 and rows[0]["id"] != prefix:
            raise InputError(f"More than one job starts with {prefix!r}. Give more of the id.")
        return _job(rows[0])

    def unfinished(self) -> list[Job]:
        rows = self._db.all("SELECT rowid, * FROM jobs WHERE ended_ms IS NULL AND instr(id, '-') = 0")
        return [_job(row) for row in sorted(rows, key=lambda row: row["rowid"])]

    def members(self, job: str) -> list[Job]:
        rows = self._db.all("SELECT * FROM jobs WHERE id > ? AND id < ? ORDER BY rowid", job, job + ".")
        return list(map(_job, rows))

    def recent(self, limit: int) -> list[Job]:
        """Newest first: the last `limit`, and any older ones that are still live."""
        jobs = list(
            map(
                _job,
                self._db.all(
                    "SELECT * FROM jobs WHERE instr(id, '-') = 0 ORDER BY rowid DESC LIMIT ?", limit
                ),
            )
        )
        shown = {job.id for job in jobs}
        return jobs + [job for job in reversed(self.unfinished()) if job.id not in shown]

    def save_manifest(self, job: str, role: Folder, manifest: Manifest) -> None:
        self._db.write("INSERT OR REPLACE INTO manifests VALUES (?, ?, ?)", job, role, pack(manifest))

    def drop_manifest(self, job: str, role: Folder) -> None:
        self._db.write("DELETE FROM manifests WHERE job = ? AND role = ?", job, role)

    def manifest(self, job: str, role: Folder) -> Manifest | None:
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
        cause=row["cause"],
        url=row["url"],
    )
