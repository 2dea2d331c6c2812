"""Keeping this host's record on the network."""

import trio

from meshpeer.peer.discovery import Discovery, topic
from meshpeer.peer.world import World
from meshpeer.protocol import limits
from meshpeer.protocol.codec import pack
from meshpeer.protocol.records import Machine, Offer, Record, Terms
from meshpeer.protocol.signed import Signed, seal

LIFE_MS = 15 * 60_000
LONGEST_LIFE_MS = 90 * 60_000  # renewed within the hour that the DHT's index lasts


class Advertiser:
    def __init__(
        self,
        world: World,
        discovery: Discovery,
        offers: tuple[Offer, ...],
        machine: Machine,
        runtime: str,
        terms: Terms | None,
    ) -> None:
        self._world = world
        self._discovery = discovery
        self._offers = offers
        self._machine = machine
        self._runtime = runtime
        self._terms = terms
        self._topics = sorted({topic(world.mesh, offer.gpu.family) for offer in offers})
        self._renew(offers)

    @property
    def _life_ms(self) -> int:
        """Gossip is costly, so in a larger network each host speaks less often."""
        crowd = max(1, len(self._discovery.directory.listings) // limits.RECORDS_IN_PAGE)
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
            runtimes=(self._runtime,),
            terms=self._terms,
        )
        signed = self._discovery.own = seal(world.mesh, world.identity, record)
        self._discovery.directory.add(signed)
        return signed

    async def _publish(self, offers: tuple[Offer, ...]) -> None:
        signed = self._renew(offers)
        await self._world.db.flush()
        await self._world.network.advertise(pack(signed), self._topics)

    async def run(self) -> None:
        while not self._discovery.joined.is_set():
            with trio.move_on_after(self._life_ms / 3000):
                await self._discovery.joined.wait()
            self._renew(self._offers)
        while True:
            await self._publish(self._offers)
            await trio.sleep(self._life_ms / 3000)

    async def withdraw(self) -> None:
        await self._publish(())
