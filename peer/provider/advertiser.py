"""Keeping this host's record on the network."""

from functools import partial

import trio

from meshpeer.peer.bell import race
from meshpeer.peer.discovery import Discovery, topic
from meshpeer.peer.provider.premises import Premises
from meshpeer.protocol import limits
from meshpeer.protocol.codec import pack
from meshpeer.protocol.records import Machine, Offer, Record
from meshpeer.protocol.signed import Signed, seal

LIFE_MS = 15 * 60_000
LONGEST_LIFE_MS = 90 * 60_000  # renewed within the hour that the DHT's index lasts


class Advertiser:
    def __init__(self, premises: Premises, discovery: Discovery, machine: Machine) -> None:
        self._premises = premises
        self._world = premises.world
        self._discovery = discovery
        self._machine = machine
        families = {gpu.kind.family for gpu in premises.stock.devices}
        self._topics = sorted(topic(self._world.mesh, family) for family in families)
        self._renew(premises.stock.offers)

    @property
    def _life_ms(self) -> int:
        """Gossip is costly, so in a larger network each host speaks less often."""
        crowd = max(1, self._discovery.directory.crowd // limits.RECORDS_IN_PAGE)
        return min(LIFE_MS * crowd, LONGEST_LIFE_MS)

    def _renew(self, offers: tuple[Offer, ...]) -> Signed:
        world, now_ms = self._world, self._world.clock.now_ms()
        last = self._discovery.directory.listings.get(world.identity.id)
        record = Record(
            # From the calendar, so that it still rises after the disk was lost.
            sequence=max(now_ms, last.record.sequence + 1 if last else 0),
            expires_ms=now_ms + self._life_ms,
            addrs=world.network.addrs,
            offers=offers,
            machine=self._machine,
            runtimes=(self._premises.runtime.name,),
            terms=self._premises.terms,
            internet=self._premises.runtime.internet,
        )
        signed = seal(world.mesh, world.identity, record)
        self._discovery.directory.add(signed)
        return signed

    async def _publish(self, offers: tuple[Offer, ...]) -> None:
        signed = self._renew(offers)
        await self._world.db.flush()
        await self._world.network.advertise(pack(signed), self._topics)

    async def run(self) -> None:
        stock, joined = self._premises.stock, self._discovery.joined
        while True:
            offers, heard = stock.offers, joined.is_set()
            if heard:
                await self._publish(offers)
            else:
                self._renew(offers)
            with trio.move_on_after(self._life_ms / 3000):
                await race(partial(self._until_not, offers), trio.sleep_forever if heard else joined.wait)

    async def _until_not(self, offers: tuple[Offer, ...]) -> None:
        await self._premises.stock.changed.until(lambda: self._premises.stock.offers != offers)

    async def withdraw(self) -> None:
        await self._publish(())
