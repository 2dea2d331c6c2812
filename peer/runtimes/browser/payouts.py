"""Sending volunteers what they are owed, by signed transfers from the host's payout key.

A transfer that has been shown to an RPC node can be mined at any later time, by anyone. So a payout keeps
one nonce and one amount until the token says that the nonce is used. If the volunteer changes its address,
the same payout is signed again for the new one. The token accepts a nonce once, so only one of them can pay.
"""

from typing import NamedTuple

import trio

from meshpeer.ledger.chain import Chain, Rejected, Unsuccessful
from meshpeer.ledger.eip712 import EvmKey, checksummed
from meshpeer.ledger.vouchers import transfer_digest
from meshpeer.peer.interfaces.system import System
from meshpeer.protocol.codec import pack, unpack
from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.leases import Transfer
from meshpeer.protocol.money import format_usdc

FOR_EVER_S = 2**40
RETRY_S = 3600  # a transfer that the chain keeps out holds up the host's other transactions while it waits


class Failure(NamedTuple):
    address: str
    reason: str
    retry_at: float


class Payouts:
    """Pays volunteers on the chain. Its tables are created by the migrations in `accounts.py`."""

    def __init__(self, system: System, chain: Chain, payout_key: EvmKey) -> None:
        assert system.mesh.token, "a network with a chain has a token"
        self._token = system.mesh.token
        self._db = system.db
        self._clock = system.clock
        self._chain = chain
        self._payout_key = payout_key
        self._lock = trio.Lock()
        self._failures: dict[str, Failure] = {}  # by volunteer
        self._held_up: str | None = None  # why payouts wait, if the cause is not any one volunteer
        self._paid: set[str] = set()  # in this round

    @property
    def problem(self) -> str | None:
        reasons = [f"A payout is waiting. {self._held_up}"] if self._held_up else []
        for key, failure in self._failures.items():
            reasons.append(
                f"The payout of {key[:8]} to {checksummed(failure.address)} failed. {failure.reason}"
            )
        return " ".join(reasons) or None

    async def pay(self, least: int, *, retry_now: bool = False) -> set[str]:
        """Pay each volunteer who is owed `least`, and return who was paid. One failure holds up no other."""
        async with self._lock:
            self._held_up = None
            self._paid = set()
            try:
                await self._book_mined()
                await self._send_due(max(least, 1), retry_now)
            except ChainError as error:
                self._held_up = str(error)
            return self._paid

    def _signed_for(self, key: str) -> list[Transfer]:
        """Return the versions of the volunteer's waiting payout: one for each address it was signed for."""
        rows = self._db.all("SELECT transfer FROM authorizations WHERE key = ?", key)
        return [unpack(Transfer, row["transfer"]) for row in rows]

    async def _book_mined(self) -> None:
        """Find the payouts that were made after we stopped waiting, or that somebody else submitted."""
        waiting = [row["key"] for row in self._db.all("SELECT DISTINCT key FROM authorizations")]
        if waiting:
            await self._chain.catch_up()
        for key in waiting:
            versions = self._signed_for(key)
            if await self._chain.is_used(versions[0]):
                ours = [transfer for transfer in versions if self._chain.transferred(transfer)]
                possible = ours or versions
                receiver = possible[0].receiver if len(possible) == 1 else None
                await self._book(key, versions[0].amount, receiver)

    async def _send_due(self, least: int, retry_now: bool) -> None:
        sql = """SELECT key FROM volunteers WHERE address IS NOT NULL
            AND (owed >= ? OR key IN (SELECT key FROM authorizations)) ORDER BY rowid"""
        due = [row["key"] for row in self._db.all(sql, least)]
        due = [key for key in due if retry_now or not self._is_deferred(key)]
        if not due:
            return
        held = await self._chain.balance(self._payout_key.address)
        for key in sorted(due, key=lambda key: key in self._failures):  # those that failed before go last
            held -= await self._pay_volunteer(key, least, held)

    def _address_of(self, key: str) -> str:
        return str(self._db.one("SELECT lower(address) FROM volunteers WHERE key = ?", key)[0])

    def _is_deferred(self, key: str) -> bool:
        failure = self._failures.get(key)
        if failure is None or failure.address != self._address_of(key):
            return False
        return trio.current_time() < failure.retry_at

    async def _pay_volunteer(self, key: str, least: int, held: int) -> int:
        """Send its waiting payout, and then a new one for what it has earned since. Returns the sum sent."""
        sent = 0
        if waiting := self._signed_for(key):
            sent = await self._send(key, waiting[0].amount, waiting[0].nonce, held)
            if not sent:
                return 0
        (owed,) = self._db.one("SELECT owed FROM volunteers WHERE key = ?", key)
        if owed >= least:
            sent += await self._send(key, owed, self._clock.random(32), held - sent)
        return sent

    async def _send(self, key: str, amount: int, nonce: bytes, held: int) -> int:
        """Send one payout to the volunteer's present address. Returns its amount, or 0 if it must wait."""
        if amount > held:
            self._held_up = (
                f"It needs {format_usdc(amount)} USDC, and {checksummed(self._payout_key.address)} "
                f"has {format_usdc(held)}. Send USDC there."
            )
            return 0
        transfer = self._sign(self._address_of(key), amount, nonce)
        self._db.write("INSERT OR IGNORE INTO authorizations VALUES (?, ?)", key, pack(transfer))
        await self._db.flush()
        try:
            await self._chain.transfer(transfer)
        except (Rejected, Unsuccessful) as error:
            self._failures[key] = Failure(transfer.receiver, str(error), trio.current_time() + RETRY_S)
            return 0
        await self._book(key, amount, transfer.receiver)
        return amount

    def _sign(self, receiver: str, amount: int, nonce: bytes) -> Transfer:
        """Sign a transfer. Signatures are deterministic, so the same terms give the same transfer again."""
        blank = Transfer(
            payer=self._payout_key.address,
            receiver=receiver,
            amount=amount,
            valid_after_s=0,
            valid_before_s=FOR_EVER_S,
            nonce=nonce,
            signature=bytes(65),
        )
        signature = self._payout_key.sign(transfer_digest(self._token, blank))
        return blank.model_copy(update={"signature": signature})

    async def _book(self, key: str, amount: int, receiver: str | None) -> None:
        """Record a payout as made. `receiver` is None if somebody else submitted one of several versions."""
        sql = "UPDATE volunteers SET owed = owed - ?, paid = paid + ? WHERE key = ?"
        self._db.write(sql, amount, amount, key)
        if receiver:
            sql = """INSERT INTO paid_to VALUES (?, ?, ?)
                ON CONFLICT (key, address) DO UPDATE SET amount = amount + excluded.amount"""
            self._db.write(sql, key, receiver, amount)
        self._db.write("DELETE FROM authorizations WHERE key = ?", key)
        self._failures.pop(key, None)
        self._paid.add(key)
        await self._db.flush()
