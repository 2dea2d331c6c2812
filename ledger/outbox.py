"""A key's transactions. Each is stored, then sent, and pushed on until it has its confirmations.

A pass compares the stored nonces with the chain's count. So one rule, "send again whatever the chain has
not counted", covers a lost broadcast, a restart, a fallback node and a reorganisation of any depth.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import trio

from meshpeer.ledger.chain import ChainDown, Gas, LacksGas, Rejected, Unsuccessful
from meshpeer.ledger.database import Database
from meshpeer.ledger.eip712 import EvmKey, checksummed, keccak
from meshpeer.ledger.lazy_imports import eth_account
from meshpeer.ledger.rpc import Head, Node, NodeRefused, Rpc
from meshpeer.protocol import limits
from meshpeer.protocol.money import format_eth

MIGRATIONS = [
    [
        # Fees are text, since wei outgrow SQLite's integers. `hashes` has one for each price offered.
        """CREATE TABLE transactions (
            sender TEXT NOT NULL, nonce INTEGER NOT NULL, purpose TEXT NOT NULL, digest BLOB NOT NULL,
            recipient TEXT NOT NULL, data BLOB NOT NULL, gas INTEGER NOT NULL,
            max_fee_wei TEXT NOT NULL, tip_wei TEXT NOT NULL, hashes TEXT NOT NULL,
            state TEXT NOT NULL DEFAULT 'pending', mined TEXT, gas_used INTEGER, cost_wei TEXT,
            PRIMARY KEY (sender, nonce))""",
        "CREATE INDEX transactions_by_digest ON transactions (digest)",
        "CREATE INDEX pending_transactions ON transactions (sender, nonce) WHERE state = 'pending'",
    ]
]

STUCK_S = 30
GIVE_UP_S = limits.CHAIN_S
_HAS_IT_ALREADY = ("known", "already", "nonce", "underpriced")  # each kind of node has its own words
_UNCONFIRMED = (
    f"A transaction is unconfirmed after {limits.CHAIN_S // 60} minutes. Are fees above max_fee_gwei?"
)
RECEIPT_LAG_S = 60  # a node may count a transaction before it has indexed it
QUICKEST_POLL_S, SLOWEST_POLL_S = 0.001, 2.0


class Fees(NamedTuple):
    max_fee_wei: int
    tip_wei: int


class Waiting(NamedTuple):
    since: float
    priced_at: float
    priced_block: int


class Standing(NamedTuple):
    head: Head
    mined: int  # the key's count of transactions
    confirmed: int


class Outbox:
    def __init__(self, db: Database, rpc: Rpc, chain_id: int, key: EvmKey, max_fee_wei: int) -> None:
        db.migrate("outbox", MIGRATIONS)
        self._db = db
        self._rpc = rpc
        self._chain_id = chain_id
        self._key = key
        self._cap_wei = max_fee_wei
        self._turn = trio.StrictFIFOLock()
        self._pushed_at = -math.inf
        self._waiting: dict[int, Waiting] = {}
        self._unexplained: dict[int, float] = {}

    async def gas(self) -> Gas:
        def read(node: Node) -> Gas:
            base_fee_wei = self._rpc.head(node).base_fee_wei
            price_wei = base_fee_wei + node.number("eth_maxPriorityFeePerGas")
            return Gas(
                self._key.address,
                self._balance(node),
                min(price_wei, self._cap_wei),
                base_fee_wei > self._cap_wei,
            )

        return await self._rpc.run(read)

    def succeeded(self, recipient: str, data: bytes) -> str | None:
        sql = "SELECT mined FROM transactions WHERE digest = ? AND sender = ? AND state = 'done'"
        row = self._db.one(sql, _digest(recipient, data), self._key.address)
        return row["mined"] if row else None

    async def send(
        self, purpose: str, recipient: str, build: Callable[[], bytes], *, once: bool = False
    ) -> str:
        """Send a transaction, wait for its confirmations, and return its hash.

        `build` makes the call's data. It runs in a thread, since it may import web3.
        A call that is still pending is not sent again. With `once`, nor is a call that has succeeded.
        """
        async with self._turn:
            data = await trio.to_thread.run_sync(build, abandon_on_cancel=True)
            if once and (mined := self.succeeded(recipient, data)):
                return mined
            twins = (row["nonce"] for row in self._pending() if row["digest"] == _digest(recipient, data))
            nonce = next(twins, None)
            if nonce is None:
                nonce = await self._enqueue(purpose, recipient, data)
        await self._until_past(nonce, patient=True)
        row = self._db.one(
            "SELECT * FROM transactions WHERE sender = ? AND nonce = ?", self._key.address, nonce
        )
        if row["state"] == "done":
            return str(row["mined"])
        why = f"failed in {row['mined']}" if row["mined"] else "gave way to another use of the same key"
        raise Unsuccessful(f"The {purpose} {why}.")

    async def catch_up(self) -> None:
        await self.push_pending()
        if pending := self._pending():
            await self._until_past(pending[-1]["nonce"], patient=False)

    async def push_pending(self) -> None:
        async with self._turn:
            await self._push_pending()
        if any(trio.current_time() - waiting.since > GIVE_UP_S for waiting in self._waiting.values()):
            raise Unsuccessful(_UNCONFIRMED)

    def _pending(self) -> list[Any]:
        sql = "SELECT * FROM transactions WHERE sender = ? AND state = 'pending' ORDER BY nonce"
        return self._db.all(sql, self._key.address)

    def _next_nonce(self) -> int:
        sql = "SELECT coalesce(max(nonce) + 1, 0) FROM transactions WHERE sender = ?"
        return int(self._db.one(sql, self._key.address)[0])

    def _balance(self, node: Node) -> int:
        return node.number("eth_getBalance", self._key.address, "latest")

    def _fees(self, node: Node, head: Head, least: Fees) -> Fees:
        """Room for the base fee to double. Only what is needed is charged."""
        tip_wei = max(node.number("eth_maxPriorityFeePerGas"), least.tip_wei, 1)
        max_fee_wei = min(max(2 * head.base_fee_wei + tip_wei, least.max_fee_wei), self._cap_wei)
        return Fees(max_fee_wei, min(tip_wei, max_fee_wei))

    def _signed(self, row: Any, fees: Fees) -> bytes:
        """Signatures are deterministic, so the stored fields give the same bytes each time."""
        fields = {"chainId": self._chain_id, "nonce": row["nonce"], "gas": row["gas"], "data": row["data"]}
        fields |= {"maxFeePerGas": fees.max_fee_wei, "maxPriorityFeePerGas": fees.tip_wei}
        fields["to"] = checksummed(row["recipient"])
        return bytes(eth_account().sign_transaction(fields, self._key.secret).raw_transaction)

    async def _enqueue(self, purpose: str, recipient: str, data: bytes) -> int:
        sender, nonce, pending = self._key.address, self._next_nonce(), self._pending()

        def prepare(node: Node) -> tuple[dict[str, Any], Fees, bytes]:
            # Estimating also tries the call, so one that would revert costs nothing.
            gas = node.number("eth_estimateGas", {"from": sender, "to": recipient, "data": "0x" + data.hex()})
            row: dict[str, Any] = {"recipient": recipient, "data": data, "gas": gas * 5 // 4}
            row["nonce"] = max(nonce, node.number("eth_getTransactionCount", sender, "latest"))
            fees, balance = self._fees(node, self._rpc.head(node), Fees(0, 0)), self._balance(node)
            needed = row["gas"] * fees.max_fee_wei + sum(r["gas"] * int(r["max_fee_wei"]) for r in pending)
            if balance < needed:
                raise LacksGas(
                    f"The {purpose} needs up to {format_eth(needed)} for gas, and {checksummed(sender)} "
                    f"has {format_eth(balance)}. Send ETH there."
                )
            return row, fees, self._signed(row, fees)

        row, fees, signed = await self._rpc.run(prepare)
        self._db.write(
            "INSERT INTO transactions (sender, nonce, purpose, digest, recipient, data, gas, max_fee_wei, "
            "tip_wei, hashes) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(sender, row["nonce"], purpose, _digest(recipient, data), recipient, data, row["gas"]),
            *(*map(str, fees), _hash(signed)),
        )
        self._pushed_at = -math.inf
        return int(row["nonce"])

    async def _until_past(self, nonce: int, *, patient: bool) -> None:
        poll_s = SLOWEST_POLL_S / 2 if self._rpc.confirmations else QUICKEST_POLL_S
        with trio.move_on_after(limits.CHAIN_S):
            while True:
                try:
                    async with self._turn:  # one pass serves all who wait
                        if trio.current_time() - self._pushed_at >= poll_s / 2:
                            await self._push_pending()
                except ChainDown:
                    if not patient:
                        raise
                if all(row["nonce"] > nonce for row in self._pending()):
                    return
                await trio.sleep(poll_s)
                poll_s = min(2 * poll_s, SLOWEST_POLL_S)
        raise Unsuccessful(_UNCONFIRMED)

    def _standing(self, node: Node) -> Standing:
        head = self._rpc.head(node)
        blocks = head.number, head.confirmed
        counts = {n: node.number("eth_getTransactionCount", self._key.address, hex(n)) for n in set(blocks)}
        return Standing(head, *(counts[n] for n in blocks))

    async def _push_pending(self) -> None:
        if not self._next_nonce():
            return
        self._pushed_at, standing = trio.current_time(), await self._rpc.run(self._standing)
        sql = (
            "UPDATE transactions SET state = 'pending' WHERE sender = ? AND nonce >= ? AND state != 'pending'"
        )
        self._db.write(sql, self._key.address, standing.confirmed)
        await self._db.flush()  # nothing is sent that is not on disk
        failure = None
        for row in self._pending():
            try:
                if row["nonce"] < standing.confirmed:
                    await self._conclude(row)
                elif row["nonce"] >= standing.mined:
                    await self._push(row, standing.head)
            except ChainDown as error:
                failure = error
                break  # later nonces wait for it anyway
        await self._db.flush()
        if failure:
            raise failure

    async def _push(self, row: Any, head: Head) -> None:
        now = trio.current_time()
        waiting = self._waiting.setdefault(row["nonce"], Waiting(now, now, head.number))
        if now - waiting.priced_at >= STUCK_S and head.number > waiting.priced_block:  # a stall is not outbid
            self._waiting[row["nonce"]] = Waiting(waiting.since, now, head.number)
            # Whatever keeps it out, it must not hold up all that come after it.
            is_passed_over = now - waiting.since >= GIVE_UP_S and int(row["max_fee_wei"]) > head.base_fee_wei
            row = await self._replace(
                row, head, void=is_passed_over and row["nonce"] == self._pending()[0]["nonce"]
            )

        def broadcast(node: Node) -> None:
            try:
                node.call("eth_sendRawTransaction", "0x" + self._signed(row, _fees_of(row)).hex())
            except (NodeRefused, Rejected) as refusal:
                if not any(word in str(refusal).lower() for word in _HAS_IT_ALREADY):
                    raise NodeRefused(f"will not take a {row['purpose']}: {refusal}") from None

        await self._rpc.run(broadcast)

    async def _replace(self, row: Any, head: Head, *, void: bool) -> Any:
        """With higher fees, since nodes want both a tenth higher. A void one sends nothing to ourselves."""
        old, new = _fees_of(row), dict(row) | ({"recipient": row["sender"], "data": b""} if void else {})

        def reprice(node: Node) -> tuple[Fees, bytes]:
            fees = self._fees(node, head, Fees(*(wei * 5 // 4 + 1 for wei in old)))
            enough = all(10 * after >= 11 * before for after, before in zip(fees, old, strict=True))
            fees = fees if enough and row["gas"] * fees.max_fee_wei <= self._balance(node) else old
            return fees, self._signed(new, fees)

        fees, signed = await self._rpc.run(reprice)
        new |= {"max_fee_wei": str(fees.max_fee_wei), "tip_wei": str(fees.tip_wei)}
        self._db.write(
            "UPDATE transactions SET recipient = ?, data = ?, max_fee_wei = ?, tip_wei = ?, hashes = ? "
            "WHERE sender = ? AND nonce = ?",
            *(new[key] for key in ("recipient", "data", "max_fee_wei", "tip_wei")),
            *(" ".join(dict.fromkeys([_hash(signed), *row["hashes"].split()])), row["sender"], row["nonce"]),
        )
        await self._db.flush()
        return new

    async def _conclude(self, row: Any) -> None:
        def find(node: Node) -> tuple[object, ...] | None:
            for candidate in row["hashes"].split():
                if receipt := node.call("eth_getTransactionReceipt", candidate):
                    gas = int(receipt["gasUsed"], 16)
                    cost = gas * int(receipt["effectiveGasPrice"], 16) + int(receipt.get("l1Fee") or "0", 16)
                    done = int(receipt["status"], 16) and receipt["to"].lower() != row["sender"]
                    return "done" if done else "failed", candidate, gas, str(cost)
            return None

        outcome, nonce = await self._rpc.run(find), row["nonce"]
        since = self._unexplained.setdefault(nonce, trio.current_time())
        if outcome or trio.current_time() - since >= RECEIPT_LAG_S:
            self._db.write(
                "UPDATE transactions SET state = ?, mined = ?, gas_used = ?, cost_wei = ? "
                "WHERE sender = ? AND nonce = ?",
                *(outcome or ("failed", None, None, None)),
                *(row["sender"], nonce),
            )
            del self._unexplained[nonce]
            self._waiting.pop(nonce, None)


def _fees_of(row: Any) -> Fees:
    return Fees(int(row["max_fee_wei"]), int(row["tip_wei"]))


def _digest(recipient: str, data: bytes) -> bytes:
    return keccak(recipient.lower().encode() + data)


def _hash(signed: bytes) -> str:
    return "0x" + keccak(signed).hex()
