"""Challenging a host's GPUs: on first use, before any money is locked there, and at random afterwards."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import trio

from meshpeer.gpu.proof.plan import plan_for
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, pack
from meshpeer.protocol.errors import PeerError
from meshpeer.protocol.messages import Challenge, Commitment, Done, Openings, Seed
from meshpeer.protocol.records import Benchmark, GpuKind
from meshpeer.protocol.text import counted, format_ops

if TYPE_CHECKING:
    from meshpeer.gpu.proof.challenge import Verdict

MIGRATIONS = [
    [
        """CREATE TABLE proofs (
            peer TEXT, gpu BLOB, gpus INTEGER NOT NULL, ops_per_s INTEGER NOT NULL, at_ms INTEGER NOT NULL,
            PRIMARY KEY (peer, gpu))""",
        "CREATE TABLE failed_proofs (peer TEXT PRIMARY KEY, at_ms INTEGER NOT NULL)",
    ]
]

TRUSTED_MS = 10 * 60_000  # within the host's rate limit for challenges
PROOF_LIFE_MS = 24 * 3_600_000
SURPRISE_ONE_IN = 16
EXCLUDED_MS = 3_600_000


class ChallengeFailed(PeerError):
    pass


class Proof(NamedTuple):
    gpus: int
    ops_per_s: int  # the claim that was upheld
    at_ms: int


class Remote:
    """Passes each step of a challenge to the host, and returns its answers."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def _commitment(self, seed: bytes) -> tuple[tuple[bytes, ...], ...]:
        await self._link.send(Seed(seed=seed))
        return (await self._link.receive(Commitment)).roots

    async def multiply(self, seed: bytes) -> Sequence[bytes]:
        return [root for roots in await self._commitment(seed) for root in roots]

    async def fill(self, seed: bytes) -> None:
        await self._link.send(Seed(seed=seed))
        await self._link.receive(Done, within_s=limits.CHALLENGE_STEP_S)

    async def sweep(self, seed: bytes) -> Sequence[Sequence[bytes]]:
        return await self._commitment(seed)

    async def open(self, seed: bytes) -> Sequence[tuple[bytes, tuple[bytes, ...]]]:
        await self._link.send(Seed(seed=seed))
        return (await self._link.receive(Openings)).leaves


def _claim(terms: LeaseTerms) -> Benchmark:
    assert terms.bid.offer.benchmark, "the auction takes no paid bid without one"
    return terms.bid.offer.benchmark


def _key(terms: LeaseTerms) -> tuple[str, bytes]:
    return key_of(terms.provider, terms.bid.offer.gpu)


def key_of(peer: str, gpu: GpuKind) -> tuple[str, bytes]:
    return peer, digest(pack(gpu))


class Proofs:
    def __init__(self, system: System) -> None:
        system.db.migrate("proofs", MIGRATIONS)
        self._system = system
        self._turns: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)
        self._failed_ms = {row["peer"]: row["at_ms"] for row in system.db.all("SELECT * FROM failed_proofs")}

    def failed_lately(self, peer: str) -> bool:
        return peer in self._failed_ms and self._system.clock.now_ms() - self._failed_ms[peer] < EXCLUDED_MS

    def upheld(self) -> dict[tuple[str, bytes], int]:
        """The speed of each host's GPUs, by `key_of`."""
        return {
            (row["peer"], row["gpu"]): row["ops_per_s"] for row in self._system.db.all("SELECT * FROM proofs")
        }

    def _is_due(self, terms: LeaseTerms) -> bool:
        system, offer = self._system, terms.bid.offer
        sql = "SELECT gpus, ops_per_s, at_ms FROM proofs WHERE peer = ? AND gpu = ?"
        row = system.db.one(sql, *_key(terms))
        if row is None:
            return True
        proof = Proof(*row)
        age_ms = abs(system.clock.now_ms() - proof.at_ms)
        if offer.count > proof.gpus or _claim(terms).ops_per_s > proof.ops_per_s or age_ms > PROOF_LIFE_MS:
            return True
        return age_ms > TRUSTED_MS and system.clock.random(1)[0] % SURPRISE_ONE_IN == 0

    async def verify(self, link: Link, terms: LeaseTerms, live: LiveJob) -> None:
        """Challenge the GPUs if that is due, or raise ChallengeFailed. Jobs that win together share one."""
        system, peer, offer = self._system, terms.provider, terms.bid.offer
        if not self._is_due(terms):
            return
        queued = self._turns[peer].locked()
        async with self._turns[peer]:
            if queued and self.failed_lately(peer):
                raise ChallengeFailed("it has just failed a check of its GPUs")
            if queued and not self._is_due(terms):
                return
            # Delete the old proof first, so that a host which evades this challenge gets another.
            system.db.write("DELETE FROM proofs WHERE peer = ? AND gpu = ?", *_key(terms))
            verdict = await self._examine(link, terms)
            if verdict.slow and not verdict.wrong:  # the network may have caused one slow answer
                verdict = await self._examine(link, terms)
            if fault := verdict.wrong or verdict.slow:
                self._failed_ms[peer] = system.clock.now_ms()
                system.db.write(
                    "INSERT OR REPLACE INTO failed_proofs VALUES (?, ?)", peer, self._failed_ms[peer]
                )
                raise ChallengeFailed(fault)
            proof = Proof(offer.count, _claim(terms).ops_per_s, system.clock.now_ms())
            system.db.write("INSERT OR REPLACE INTO proofs VALUES (?, ?, ?, ?, ?)", *_key(terms), *proof)
        if offer.gpu.simulated:
            live.events.emit(
                "verified", f"{counted(offer.count, 'simulated GPU')} passed a scaled-down challenge"
            )
        else:
            live.events.emit(
                "verified",
                f"{counted(offer.count, 'GPU')} passed a challenge, at {format_ops(verdict.ops_per_s)} each",
            )

    async def _examine(self, link: Link, terms: LeaseTerms) -> "Verdict":
        from meshpeer.gpu.proof.challenge import examine  # NumPy, which a job on a proven host never needs

        system = self._system
        offer = terms.bid.offer
        claim = _claim(terms)
        await link.send(Challenge())
        await link.receive(Done, within_s=limits.CHALLENGE_STEP_S)
        plan = plan_for(offer.gpu, claim)
        return await examine(
            Remote(link), plan, offer.count, claim.ops_per_s, system.clock.random, system.compute
        )
