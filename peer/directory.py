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
        world.db.migrate("directory", MIGRATIONS)
        stored = (unpack(Signed, row["record"]) for row in world.db.all("SELECT record FROM records"))
        self.listings = {signed.signer: Listing(signed, unpack(Record, signed.body)) for signed in stored}

    def add(self, signed: Signed) -> None:
        """Raises PeerFault for a forged, expired or malformed record. An old one is ignored."""
        peer = signed.signer
        known = self.listings.get(peer)
        if known and known.signed == signed:
            return
        record = open_record(self._world.mesh, signed, self._world.clock.now_ms())
        if known.record.sequence >= record.sequence if known else len(self.listings) >= limits.RECORDS:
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
        now_ms = self._world.clock.now_ms()
        return [listing for listing in self.listings.values() if listing.record.expires_ms > now_ms]

    def selling(self) -> list[Listing]:
        return [listing for listing in self.unexpired() if listing.record.offers]

    def is_current(self, peer: str) -> bool:
        listing = self.listings.get(peer)
        fresh = listing is not None and listing.record.expires_ms > self._world.clock.now_ms()
        return fresh and peer not in self.unreachable

    def contact(self, peer: str) -> Contact:
        listing = self.listings.get(peer)
        return listing.contact if listing else Contact(peer, ())

    def forget_old(self) -> None:
        crowded = len(self.listings) > limits.RECORDS // 2
        horizon_ms = self._world.clock.now_ms() - (0 if crowded else FORGET_AFTER_MS)
        for peer in [p for p, listing in self.listings.items() if listing.record.expires_ms < horizon_ms]:
            del self.listings[peer]
            self.unreachable.discard(peer)
            self._world.db.write("DELETE FROM records WHERE peer = ?", peer)
