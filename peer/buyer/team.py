"""The people who share an agent. Each has a named token, their own jobs, and a limit on their cost."""

from typing import Literal, NamedTuple

from meshpeer.ledger.database import Database
from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.job.store import JobStore
from meshpeer.protocol.errors import InputError, NotFound
from meshpeer.protocol.money import format_usdc

MIGRATIONS = [
    [
        """CREATE TABLE tokens (
            name TEXT PRIMARY KEY, kind TEXT NOT NULL, digest TEXT UNIQUE, credit INTEGER NOT NULL)"""
    ]
]

Kind = Literal["member", "metrics"]


class Member(NamedTuple):
    name: str
    kind: Kind
    digest: str | None  # of its token; none once revoked
    credit: int


class Team:
    def __init__(self, db: Database, jobs: JobStore, ledger: Ledger) -> None:
        db.migrate("team", MIGRATIONS)
        self._db = db
        self._jobs = jobs
        self._ledger = ledger
        self.members = {row["name"]: Member(*row) for row in db.all("SELECT * FROM tokens ORDER BY rowid")}

    def find(self, name: str) -> Member:
        if name not in self.members:
            raise NotFound(f"There is no token named {name!r:.40}. `meshctl token list` shows them.")
        return self.members[name]

    def save(self, member: Member) -> None:
        self._db.write("INSERT OR REPLACE INTO tokens VALUES (?, ?, ?, ?)", *member)
        self.members[member.name] = member

    def holder(self, digest: str) -> Member | None:
        return next((member for member in self.members.values() if member.digest == digest), None)

    def use_of(self, name: str) -> tuple[int, int]:
        """Return what the member's jobs have cost, and the unspent budgets of the unfinished ones."""
        spent = reserved = 0
        for job in self._jobs.unsettled(name):
            cost = sum(row.cost for row in self._ledger.leases_of(job.id))
            spent += cost
            if not job.ended_ms:
                reserved += max((job.spec.budget or 0) - cost, 0)
        return self._jobs.ended_cost(name) + spent, reserved

    def left(self, name: str) -> int:
        return max(self.find(name).credit - sum(self.use_of(name)), 0)

    def require(self, name: str, more: int) -> None:
        """Raise InputError unless the member has that much credit left."""
        left = self.left(name)
        if more <= left:
            return
        if left:
            raise InputError(
                f"That needs {format_usdc(more)} USDC of credit, and {name} has {format_usdc(left)} left. "
                "Give a lower --budget, wait for a job to end, or ask for a higher limit."
            )
        _, reserved = self.use_of(name)
        if reserved:
            raise InputError(
                f"{name} has no credit left: the rest is set aside for unfinished jobs. "
                "Wait for one to end. A job with no --budget sets all of it aside."
            )
        raise InputError(f"{name} has no credit left. Ask for a higher limit.")
