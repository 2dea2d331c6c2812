"""Those who share an agent: each has a named token, jobs of their own, and a limit on what those may cost."""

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
        self._db, self._jobs, self._ledger = db, jobs, ledger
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
        """What its jobs have cost, and what is set aside for the rest of its unfinished ones' budgets."""
        spent = reserved = 0
        for job in self._jobs.unsettled(name):
            cost = sum(row.cost for row in self._ledger.leases_of(job.id))
            spent += cost
            reserved += 0 if job.ended_ms else max((job.spec.budget or 0) - cost, 0)
        return self._jobs.ended_cost(name) + spent, reserved

    def left(self, name: str) -> int:
        return max(self.find(name).credit - sum(self.use_of(name)), 0)

    def require(self, name: str, more: int) -> None:
        if more > (left := self.left(name)):
            if not left and self.use_of(name)[1]:
                raise InputError(
                    f"{name} has no credit left: the rest is set aside for unfinished jobs. "
                    "Wait for one to end. A job with no --budget sets all of it aside."
                )
            if not left:
                raise InputError(f"{name} has no credit left. Ask for a higher limit.")
            raise InputError(
                f"That needs {format_usdc(more)} USDC of credit, and {name} has {format_usdc(left)} left. "
                "Give a lower --budget, wait for a job to end, or ask for a higher limit."
            )
