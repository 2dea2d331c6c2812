"""The payments that bought jobs over HTTP. Each payment can buy only one job."""

from dataclasses import dataclass, fields, replace
from typing import Any

from meshpeer.ledger.database import Database
from meshpeer.protocol.codec import Model, pack, unpack
from meshpeer.protocol.leases import Transfer, Voucher

MIGRATIONS = [
    [
        """CREATE TABLE sales (
            payment BLOB PRIMARY KEY, token TEXT NOT NULL UNIQUE, lease TEXT NOT NULL, payer TEXT NOT NULL,
            amount INTEGER NOT NULL, "order" BLOB NOT NULL, retry_key BLOB, voucher BLOB, transfer BLOB,
            "transaction" TEXT, paid INTEGER NOT NULL)""",
        "CREATE INDEX unpaid_sales ON sales (payment) WHERE NOT paid",
    ]
]


@dataclass(frozen=True)
class Sold:
    payment: bytes
    token: str  # names the job in URLs. A secret, since the payment itself becomes public on the chain
    lease: str
    payer: str
    amount: int
    order: bytes
    retry_key: bytes | None
    voucher: Voucher | None = None
    transfer: Transfer | None = None
    transaction: str | None = None
    paid: bool = False


class Sales:
    def __init__(self, db: Database) -> None:
        db.migrate("sales", MIGRATIONS)
        self._db = db

    def save(self, sold: Sold) -> Sold:
        values = [getattr(sold, field.name) for field in fields(Sold)]
        self._db.write(
            f"INSERT OR REPLACE INTO sales VALUES ({', '.join('?' * len(values))})",
            *(pack(value) if isinstance(value, Model) else value for value in values),
        )
        return sold

    def drop(self, sold: Sold) -> None:
        self._db.write("DELETE FROM sales WHERE payment = ?", sold.payment)

    def of_payment(self, payment: bytes) -> Sold | None:
        row = self._db.one("SELECT * FROM sales WHERE payment = ?", payment)
        return _sold(row) if row else None

    def of_token(self, token: str) -> Sold | None:
        row = self._db.one("SELECT * FROM sales WHERE token = ? AND paid", token)
        return _sold(row) if row else None

    def unpaid(self) -> list[Sold]:
        return [_sold(row) for row in self._db.all("SELECT * FROM sales WHERE NOT paid")]


def _sold(row: Any) -> Sold:
    voucher = unpack(Voucher, row["voucher"]) if row["voucher"] else None
    transfer = unpack(Transfer, row["transfer"]) if row["transfer"] else None
    return replace(Sold(**row), voucher=voucher, transfer=transfer, paid=bool(row["paid"]))
