"""What each volunteer has earned, and paying it out.

Earnings are pending until a result of the volunteer's agrees with another's, and are then owed.
"""

from typing import NamedTuple

import trio

from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.vouchers import transfer_digest
from meshpeer.peer.provider.till import Till
from meshpeer.peer.world import World
from meshpeer.protocol.codec import pack, unpack
from meshpeer.protocol.deals import Transfer
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.money import HOUR_MS

MIGRATIONS = [
    [
        """CREATE TABLE volunteers (
            key TEXT PRIMARY KEY, address TEXT, tasks INTEGER NOT NULL DEFAULT 0,
            checks INTEGER NOT NULL DEFAULT 0, pending INTEGER NOT NULL DEFAULT 0,
            owed INTEGER NOT NULL DEFAULT 0, paid INTEGER NOT NULL DEFAULT 0,
            dropped INTEGER NOT NULL DEFAULT 0, dust INTEGER NOT NULL DEFAULT 0)""",
        "CREATE TABLE payouts (key TEXT PRIMARY KEY, transfer BLOB NOT NULL)",
    ]
]
FOR_EVER_S = 2**40  # one authorization is tried until it works, so that no second can pay the same


class Account(NamedTuple):
    key: str
    address: str | None = None
    tasks: int = 0
    checks: int = 0
    pending: int = 0
    owed: int = 0
    paid: int = 0
    dropped: bool = False


class Accounts:
    def __init__(self, world: World, till: Till | None, purse: EvmKey) -> None:
        world.db.migrate("volunteers", MIGRATIONS)
        self.purse = purse
        self.problem: str | None = None
        self._world, self._db, self._till = world, world.db, till
        self._paying = trio.Lock()

    def of(self, key: str) -> Account:
        row = self._db.one("SELECT * FROM volunteers WHERE key = ?", key)
        return Account(*row[:-1]) if row else Account(key)

    def all(self) -> list[Account]:
        return [
            Account(*row[:-1]) for row in self._db.all("SELECT * FROM volunteers WHERE tasks ORDER BY rowid")
        ]

    def _change(self, key: str, changes: str, *values: object) -> None:
        self._db.write(f"UPDATE volunteers SET {changes} WHERE key = ?", *values, key)

    def open(self, key: str, address: str | None) -> None:
        self._db.write("INSERT OR IGNORE INTO volunteers (key) VALUES (?)", key)
        self._change(key, "address = coalesce(?, address)", address)

    def earn(self, key: str, price: int, ms: int, percent: int) -> None:
        """A short task earns less than the token's smallest unit, so the remainder is carried."""
        (dust,) = self._db.one("SELECT dust FROM volunteers WHERE key = ?", key)
        whole, dust = divmod(dust + price * ms * percent, HOUR_MS * 100)
        self._change(key, "tasks = tasks + 1, pending = pending + ? * (NOT dropped), dust = ?", whole, dust)

    def uphold(self, key: str) -> None:
        self._change(key, "checks = checks + 1, owed = owed + pending, pending = 0")

    def drop(self, key: str) -> None:
        self._change(key, "pending = 0, dropped = 1")

    async def pay(self, least: int) -> list[str]:
        """Returns who was paid. Each authorization is on disk before it is sent."""
        if not (self._till and (token := self._world.mesh.token)):
            return []
        async with self._paying:
            sql = """SELECT * FROM volunteers WHERE owed >= ? AND address IS NOT NULL
                AND key NOT IN (SELECT key FROM payouts)"""
            for row in self._db.all(sql, max(least, 1)):
                blank = Transfer(
                    payer=self.purse.address,
                    receiver=row["address"],
                    amount=row["owed"],
                    valid_after_s=0,
                    valid_before_s=FOR_EVER_S,
                    nonce=self._world.clock.random(32),
                    signature=bytes(65),
                )
                signed = blank.model_copy(
                    update={"signature": self.purse.sign(transfer_digest(token, blank))}
                )
                self._db.write("INSERT INTO payouts VALUES (?, ?)", row["key"], pack(signed))
            await self._db.flush()
            self.problem = None
            due = self._db.all("SELECT * FROM payouts")
            return [key for key, packed in due if await self._send(self._till, key, unpack(Transfer, packed))]

    async def _send(self, till: Till, key: str, transfer: Transfer) -> bool:
        try:
            await till.chain.transfer(transfer)
        except MeshError as error:
            self.problem = f"A payout is waiting. {error}"
            return False
        self._change(key, "owed = owed - ?, paid = paid + ?", transfer.amount, transfer.amount)
        self._db.write("DELETE FROM payouts WHERE key = ?", key)
        await self._db.flush()
        return True
