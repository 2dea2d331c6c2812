"""The ledger on disk. Buyer and provider keep the same tables, each from its own side."""

from typing import Any, NamedTuple

from meshpeer.ledger.accounts import Account
from meshpeer.ledger.database import Database
from meshpeer.ledger.receipts import Deal, Tally
from meshpeer.protocol.codec import M, Model, pack, unpack
from meshpeer.protocol.deals import ChannelConfig, Deposit, Receipt, Voucher
from meshpeer.protocol.messages import Payment
from meshpeer.protocol.signed import Mesh, Signed

MIGRATIONS = [
    [
        """CREATE TABLE channels (
            id BLOB PRIMARY KEY, peer TEXT NOT NULL, config BLOB NOT NULL, state TEXT NOT NULL,
            balance INTEGER NOT NULL, claimed INTEGER NOT NULL, owed INTEGER NOT NULL,
            voucher BLOB, deposit BLOB)""",
        """CREATE TABLE leases (
            id TEXT PRIMARY KEY, job TEXT NOT NULL, peer TEXT NOT NULL, award BLOB NOT NULL,
            awarded_ms INTEGER NOT NULL, started_ms INTEGER, ended_ms INTEGER, reason TEXT,
            declined INTEGER NOT NULL DEFAULT 0,
            paid_ms INTEGER NOT NULL DEFAULT 0, paid INTEGER NOT NULL DEFAULT 0)""",
        "CREATE INDEX leases_of_job ON leases (job)",
        "CREATE INDEX open_leases ON leases (id) WHERE ended_ms IS NULL",
        """CREATE TABLE receipts (
            lease TEXT NOT NULL, sequence INTEGER NOT NULL, receipt BLOB NOT NULL, payment BLOB,
            PRIMARY KEY (lease, sequence)) WITHOUT ROWID""",
    ]
]


class LeaseRow(NamedTuple):
    deal: Deal
    started_ms: int | None
    ended_ms: int | None
    reason: str | None
    paid_ms: int
    paid: int


class Ledger:
    def __init__(self, db: Database, mesh: Mesh) -> None:
        db.migrate("ledger", MIGRATIONS)
        self._db = db
        self._mesh = mesh
        self.accounts = {row["id"]: _account(row) for row in db.all("SELECT * FROM channels ORDER BY rowid")}

    async def flush(self) -> None:
        await self._db.flush()

    def save_account(self, account: Account) -> Account:
        if self.accounts.get(account.id) != account:
            self._db.write(
                "INSERT INTO channels VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
                "(state, balance, claimed, owed, voucher, deposit) = (excluded.state, excluded.balance, "
                "excluded.claimed, excluded.owed, excluded.voucher, excluded.deposit)",
                *(account.id, account.peer, pack(account.config), account.state),
                *(account.balance, account.claimed, account.owed),
                *(_pack(account.voucher), _pack(account.deposit)),
            )
            self.accounts[account.id] = account
        return account

    def add_lease(self, deal: Deal, peer: str, now_ms: int) -> None:
        self._db.write(
            "INSERT INTO leases (id, job, peer, award, awarded_ms) VALUES (?, ?, ?, ?, ?)",
            *(deal.lease, deal.award.job, peer, pack(deal.signed), now_ms),
        )

    def has_lease(self, lease: str) -> bool:
        return self._db.one("SELECT 1 FROM leases WHERE id = ?", lease) is not None

    def decline_lease(self, lease: str, now_ms: int, reason: str) -> None:
        """An award that the host did not take is kept, but is no attempt."""
        self._db.write("UPDATE leases SET declined = 1 WHERE id = ?", lease)
        self.end_lease(lease, now_ms, reason)

    def start_lease(self, lease: str, now_ms: int) -> None:
        self._db.write("UPDATE leases SET started_ms = ? WHERE id = ?", now_ms, lease)

    def end_lease(self, lease: str, now_ms: int, reason: str) -> None:
        sql = "UPDATE leases SET ended_ms = ?, reason = ? WHERE id = ? AND ended_ms IS NULL"
        self._db.write(sql, now_ms, reason, lease)

    def open_leases(self) -> list[Deal]:
        rows = self._db.all("SELECT award FROM leases WHERE ended_ms IS NULL")
        return [Deal.of(self._mesh, unpack(Signed, row["award"])) for row in rows]

    def receipts_from(self, lease: str, sequence: int) -> list[Signed]:
        sql = "SELECT receipt FROM receipts WHERE lease = ? AND sequence >= ? ORDER BY sequence"
        return [unpack(Signed, row["receipt"]) for row in self._db.all(sql, lease, sequence)]

    def leases_of(self, job: str) -> list[LeaseRow]:
        rows = self._db.all("SELECT * FROM leases WHERE job = ? AND NOT declined ORDER BY rowid", job)
        return [
            LeaseRow(
                Deal.of(self._mesh, unpack(Signed, row["award"])), *(row[key] for key in LeaseRow._fields[1:])
            )
            for row in rows
        ]

    def lease_totals(self) -> tuple[int, int]:
        """How many leases ran, and their paid milliseconds."""
        row = self._db.one("SELECT count(started_ms), coalesce(sum(paid_ms), 0) FROM leases")
        return row[0], row[1]

    def add_receipt(self, tally: Tally, receipt: Signed) -> None:
        sql = "INSERT INTO receipts VALUES (?, ?, ?, NULL)"
        self._db.write(sql, tally.deal.lease, tally.count - 1, pack(receipt))

    def add_payment(self, tally: Tally, payment: Payment) -> None:
        lease = tally.deal.lease
        sql = "UPDATE receipts SET payment = ? WHERE lease = ? AND sequence = ?"
        self._db.write(sql, pack(payment), lease, payment.sequence)
        self._db.write(
            "UPDATE leases SET paid_ms = ?, paid = ? WHERE id = ?", tally.billed_ms, tally.amount, lease
        )

    def paid_receipts(self, lease: str) -> list[tuple[Signed, Payment]]:
        sql = "SELECT * FROM receipts WHERE lease = ? AND payment IS NOT NULL ORDER BY sequence"
        rows = self._db.all(sql, lease)
        return [(unpack(Signed, row["receipt"]), unpack(Payment, row["payment"])) for row in rows]

    def last_paid(self, deal: Deal) -> tuple[Tally, Payment | None]:
        sql = "SELECT * FROM receipts WHERE lease = ? AND payment IS NOT NULL ORDER BY sequence DESC LIMIT 1"
        if (row := self._db.one(sql, deal.lease)) is None:
            return Tally.start(deal), None
        signed = unpack(Signed, row["receipt"])
        return Tally.start(deal).after(signed, unpack(Receipt, signed.body)), unpack(Payment, row["payment"])


def _pack(model: Model | None) -> bytes | None:
    return None if model is None else pack(model)


def _unpack(model: type[M], data: bytes | None) -> M | None:
    return None if data is None else unpack(model, data)


def _account(row: Any) -> Account:
    return Account(
        id=row["id"],
        peer=row["peer"],
        config=unpack(ChannelConfig, row["config"]),
        state=row["state"],
        balance=row["balance"],
        claimed=row["claimed"],
        owed=row["owed"],
        voucher=_unpack(Voucher, row["voucher"]),
        deposit=_unpack(Deposit, row["deposit"]),
    )
