"""Keeping the directory full: gossip for changes, bulk pulls for a start, the DHT for the rest."""

import heapq
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import trio

from meshpeer.gpu.catalogue import FAMILIES, OTHER
from meshpeer.market.rations import Rate, Rations
from meshpeer.peer.bell import Bell
from meshpeer.peer.directory import Directory
from meshpeer.peer.link import Link, Links
from meshpeer.peer.world import World, monotonic_ms
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import LinkLost, PeerError, PeerFault, Refused
from meshpeer.protocol.messages import ListRecords, Probe, Probed, Records
from meshpeer.protocol.records import Contact
from meshpeer.protocol.signed import Mesh

PULL_FROM = 3
PULL_TRIES = 24
FIRST_PULL_S = 3
REFRESH_S, SLOWEST_REFRESH_S = 60, 1800
RETRY_S = 0.25
OTHER_NETWORK = "that peer is on network"


def topic(mesh: Mesh, family: str) -> str:
    return f"meshpeer/1/{mesh.id}/{family}"


class Discovery:
    def __init__(
        self, world: World, links: Links, first_contacts: Sequence[Contact], *, selling: bool = False
    ) -> None:
        self.directory = Directory(world, selling=selling)
        self.problem: str | None = None  # why the last pull reached nobody
        self.joined = trio.Event()  # some peer has answered us, or asked
        self._world = world
        self._links = links
        self._first_contacts = first_contacts
        self._wanted = trio.Event()
        self._pulled = Bell()
        self._pulls = 0
        self._probes = Rations(Rate(10, 10_000), Rate(100, 1000))

    async def run(self) -> None:
        topics = [topic(self._world.mesh, family) for family in (*FAMILIES, OTHER)]
        await self._world.network.subscribe(topics, self.directory)
        retry_s = RETRY_S
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._search)
            nursery.start_soon(self._gossip_unless_narrow)
            while True:
                self.directory.forget_old()
                keepers, answered = self.directory.keepers, await self._pull_from_several()
                if self.directory.keepers != keepers and not self.directory.narrow:
                    await self._pull_from_several()  # only now do we know who has all of the records
                self._wanted = trio.Event()
                self._announce_pull()
                await self._world.db.flush()
                retry_s = RETRY_S if answered else min(retry_s * 1.5, REFRESH_S)
                with trio.move_on_after(self._period_s if answered else retry_s):
                    await self._wanted.wait()

    async def _gossip_unless_narrow(self) -> None:
        directory = self.directory
        while True:
            await directory.changed.until(lambda: directory.narrow)
            await self._world.network.listen(False)
            await self._pulled.until(lambda: not directory.narrow)
            await self._world.network.listen(True)

    async def warm(self) -> None:
        """Wait for the first look at the network."""
        with trio.move_on_after(FIRST_PULL_S):
            await self._pulled.until(lambda: self._pulls)

    async def refresh(self) -> None:
        self._wanted.set()
        with trio.move_on_after(FIRST_PULL_S):
            await self._pulled.wait()

    async def answer(self, link: Link, request: ListRecords) -> None:
        if request.mesh != self._world.mesh.id:
            raise Refused(f"{OTHER_NETWORK} {self._world.mesh.id}, not {request.mesh}")
        if request.own:
            self.directory.add(request.own, request.own_left_ms)
        self.joined.set()
        directory = self.directory
        page = list(islice(directory.after(request.after), limits.RECORDS_IN_PAGE))
        records, left_ms = tuple(entry.signed for entry in page), tuple(map(directory.left_ms, page))
        await link.send(Records(records=records, left_ms=left_ms, crowd=directory.crowd))

    async def answer_probe(self, link: Link, probe: Probe) -> None:
        if not self._probes.take(link.peer, monotonic_ms(), known=False):
            raise Refused("it has answered too many probes lately")
        reached = await self._world.network.dial_back(link.peer, probe.addrs)
        await link.send(Probed(now_ms=self._world.clock.now_ms(), reached=reached))

    async def probe(self) -> list[tuple[int, bool]]:
        """From a few peers: how far our clock is ahead of theirs, and whether they can reach us."""
        answers, clock = [], self._world.clock

        async def ask(contact: Contact) -> None:
            with suppress(PeerError):
                request = Probe(addrs=self._world.network.addrs)
                probed = await self._links.request(contact, request, Probed, within_s=limits.SILENCE_S)
                answers.append((clock.now_ms() - probed.now_ms, probed.reached))

        async with trio.open_nursery() as nursery:
            for contact in self._likeliest(2 * PULL_FROM):
                nursery.start_soon(ask, contact)
        return answers

    @property
    def _period_s(self) -> float:
        return min(REFRESH_S * max(1, self.directory.crowd / limits.RECORDS_IN_PAGE), SLOWEST_REFRESH_S)

    def _announce_pull(self) -> None:
        self._pulls += 1
        self._pulled.ring()

    async def _search(self) -> None:
        await self.joined.wait()
        while True:
            if not self.directory.narrow:
                await self._world.network.search(self.directory.is_current)
            await trio.sleep(5 * self._period_s)

    def _likeliest(self, count: int) -> list[Contact]:
        """At random among those likely to be up. In a crowd, keepers come first, and one of the others."""
        directory, firsts = self.directory, {contact.peer: contact for contact in self._first_contacts}
        salt, keepers = self._world.clock.random(8), set(directory.keepers)

        def rank(peer: str) -> tuple[bool, bool, bytes]:
            likely = directory.is_current(peer) or peer in firsts
            return peer in directory.unreachable, not likely, digest(salt + peer.encode())

        def contact(peer: str) -> Contact:
            given = (addr for first in self._first_contacts if first.peer == peer for addr in first.addrs)
            return Contact(peer, tuple(dict.fromkeys((*given, *directory.contact(peer).addrs))))

        others = [peer for peer in {**directory.listings, **firsts} if peer != self._world.identity.id]
        chosen = sorted((peer for peer in others if peer in keepers and directory.is_current(peer)), key=rank)
        anyone = heapq.nsmallest(count, others, key=rank)
        order = dict.fromkeys([*chosen[: PULL_FROM - 1], *anyone[:1], *chosen, *anyone])
        return [contact(peer) for peer in islice(order, count)]

    async def _pull_from_several(self) -> bool:
        """One peer could hide its rivals."""
        candidates = iter(self._likeliest(PULL_TRIES))
        answered = False

        async def pull_from_one() -> None:
            nonlocal answered
            for contact in candidates:
                try:
                    await self._pull(contact)
                except PeerError as error:
                    self.problem = None if answered else str(error)
                    if isinstance(error, LinkLost):
                        self.directory.unreachable.add(contact.peer)
                else:
                    answered, self.problem = True, None
                    self.joined.set()
                    self._announce_pull()
                    return

        async with trio.open_nursery() as nursery:
            for _ in range(1 if self.directory.narrow else PULL_FROM):
                nursery.start_soon(pull_from_one)
        return answered

    async def _pull(self, contact: Contact) -> None:
        after = ""
        for _ in range(limits.RECORDS // limits.RECORDS_IN_PAGE):
            own = None if after else self.directory.listings.get(self._world.identity.id)
            request = ListRecords(
                mesh=self._world.mesh.id,
                after=after,
                own=own.signed if own else None,
                own_left_ms=self.directory.left_ms(own) if own else 0,
            )
            page = await self._links.request(contact, request, Records, within_s=limits.SILENCE_S)
            self.directory.unreachable.discard(contact.peer)
            for signed, left_ms in zip(page.records, page.left_ms, strict=False):
                with suppress(PeerFault):
                    self.directory.add(signed, left_ms)
            self.directory.reported_crowd = page.crowd
            if len(page.records) < limits.RECORDS_IN_PAGE or self.directory.narrow:
                return
            after = page.records[-1].signer
