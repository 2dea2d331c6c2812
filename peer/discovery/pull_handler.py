"""Answering a peer's pull: it leaves its own record, and takes a page of the directory."""

from itertools import islice

import trio

from meshpeer.market.rate_limit import Rate, Rations
from meshpeer.peer.discovery.directory import Directory
from meshpeer.peer.discovery.topics import topics_of
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.system import World
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.codec import pack
from meshpeer.protocol.errors import Refused
from meshpeer.protocol.messages import ListRecords, Records

NEW_RECORDS_OF_SOURCE = Rate(200, 1000)
OTHER_NETWORK = "that peer is on network"


class Registrar:
    def __init__(self, world: World, directory: Directory, joined: trio.Event) -> None:
        self._world, self._directory, self._joined = world, directory, joined
        self._newcomers = Rations(NEW_RECORDS_OF_SOURCE)
        self._introductions = Rations(NEW_RECORDS_OF_SOURCE)

    async def answer(self, link: Link, request: ListRecords) -> None:
        if request.mesh != self._world.mesh.id:
            raise Refused(f"{OTHER_NETWORK} {self._world.mesh.id}, not {request.mesh}")
        directory, network, own = self._directory, self._world.network, request.own
        if own and own.signer == link.peer and self._has_ration_for(link):
            directory.add(own, request.own_left_ms)
        self._joined.set()
        page = list(islice(directory.after(request.after), limits.RECORDS_IN_PAGE))
        await link.send(
            Records(
                records=tuple(entry.signed for entry in page),
                left_ms=tuple(map(directory.left_ms, page)),
                crowd=directory.crowd,
                inside=tuple(entry.signed.signer in network.insiders for entry in page),
            )
        )
        if own and link.peer not in network.insiders and network.is_near(link.peer):
            await self._introduce(link.peer, link.stream.source)

    def _has_ration_for(self, link: Link) -> bool:
        known = link.peer in self._directory.listings
        return known or self._newcomers.take(link.stream.source, monotonic_ms())

    async def _introduce(self, peer: str, source: str) -> None:
        """Its record in our gossip tells those who trust us that it is really on a private network."""
        network, listing = self._world.network, self._directory.listings.get(peer)
        if not (self._introductions.take(source, monotonic_ms()) and listing):
            return
        if await network.dial_back(peer, listing.record.addrs) and peer in network.insiders:
            self._directory.vouch(peer)
            gpus = (offer.gpu for offer in listing.record.offers)
            await network.tell(pack(listing.signed), topics_of(self._world.mesh, gpus))
