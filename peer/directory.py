"""The newest sound record of every known provider."""

from contextlib import suppress
from typing import NamedTuple

from meshpeer.peer.bell import Bell
from meshpeer.peer.world import World
from meshpeer.protocol import limits
from meshpeer.protocol.codec import pack, unpack
from meshpeer.protocol.errors import PeerFault
from meshpeer.protocol.records import Contact, Record, open_record
from meshpeer.protocol.signed import Signed

MIGRATIONS = [["CREATE TABLE records (peer TEXT PRIMARY KEY, record BLOB NOT NULL)"]]

FORGET_AFTER_MS = 30 * 86_400_000
SAME_TIME_MS = 60_000


class Listing(NamedTuple):
    signed: Signed
    record: Record

    @property
    def contact(self) -> Contact:
        return Contact(self.signed.signer, self.record.addrs)


class Directory:
    """Expired records are kept for their addresses, so a restart needs no first contact."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.changed = Bell()
        self.unreachable: set[str] = set()  # cleared by a newer record, or an answer
        self._behind_ms: dict[str, int] = {}  # how far a provider's clock is behind ours
        world.db.migrate("directory", MIGRATIONS)
        stored = (unpack(Signed, row["record"]) for row in world.db.all("SELECT record FROM records"))
        self.listings = {signed.signer: Listing(signed, unpack(Record, signed.body)) for signed in stored}

    def left_ms(self, listing: Listing) -> int:
        behind_ms = self._behind_ms.get(listing.signed.signer, 0)
        return max(listing.record.expires_ms + behind_ms - self._world.clock.now_ms(), 0)

    def add(self, signed: Signed, left_ms: int = 0) -> None:
        """Raises PeerFault for a forged or malformed record. An old one is ignored.

        `left_ms` is how long the sender gives it to live. That can only lengthen its life, and not by much.
        """
        peer, now_ms = signed.signer, self._world.clock.now_ms()
        known = self.listings.get(peer)
        same = known is not None and known.signed == signed
        record = known.record if known and same else open_record(self._world.mesh, signed, now_ms)
        if not same and (
            known.record.sequence >= record.sequence if known else len(self.listings) >= limits.RECORDS
        ):
            return
        left_ms = min(left_ms, record.expires_ms - record.sequence)  # a sequence number is when it was signed
        if left_ms > self.left_ms(Listing(signed, record)) + SAME_TIME_MS:
            self._behind_ms[peer] = min(now_ms + left_ms - record.expires_ms, limits.CLOCK_SKEW_MS)
            self.changed.ring()
        if same or not self.left_ms(Listing(signed, record)):
            return
        self.listings[peer] = Listing(signed, record)
        self.unreachable.discard(peer)
        self._world.db.write("INSERT OR REPLACE INTO records VALUES (?, ?)", peer, pack(signed))
        self.changed.ring()

    def inspect(self, data: bytes) -> tuple[str, int]:
        signed = unpack(Signed, data)
        return signed.signer, open_record(self._world.mesh, signed, self._world.clock.now_ms()).sequence

    def hear(self, data: bytes) -> None:
        with suppress(PeerFault):
            self.add(unpack(Signed, data))

    def unexpired(self) -> list[Listing]:
        now_ms, behind = self._world.clock.now_ms(), self._behind_ms
        return [x for peer, x in self.listings.items() if x.record.expires_ms + behind.get(peer, 0) > now_ms]

    def selling(self) -> list[Listing]:
        return [listing for listing in self.unexpired() if listing.record.offers]

    def is_current(self, peer: str) -> bool:
        listing = self.listings.get(peer)
        return listing is not None and self.left_ms(listing) > 0 and peer not in self.unreachable

    def contact(self, peer: str) -> Contact:
        listing = self.listings.get(peer)
        return listing.contact if listing else Contact(peer, ())

    def forget_old(self) -> None:
        crowded = len(self.listings) > limits.RECORDS // 2
        horizon_ms = self._world.clock.now_ms() - (0 if crowded else FORGET_AFTER_MS)
        for peer in [
            p
            for p, listing in self.listings.items()
            if listing.record.expires_ms + self._behind_ms.get(p, 0) < horizon_ms
        ]:
            self._behind_ms.pop(peer, None)
            del self.listings[peer]
            self.unreachable.discard(peer)
            self._world.db.write("DELETE FROM records WHERE peer = ?", peer)
