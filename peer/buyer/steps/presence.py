"""Whether this agent was awake and online. Without both, a host's silence is no evidence against it."""

import math
from contextlib import suppress
from functools import partial
from typing import Literal

import trio

from meshpeer.ledger.chain import Chain
from meshpeer.peer.concurrency import stagger
from meshpeer.peer.discovery.service import Discovery
from meshpeer.peer.interfaces.clock import Clock
from meshpeer.peer.messaging.link import Links
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import is_loopback
from meshpeer.protocol.errors import ChainError, LinkLost, PeerError
from meshpeer.protocol.messages import Probe, Probed
from meshpeer.protocol.records import Contact

TICK_S = 2
LATE_S = 3  # a tick that is this late shows that the machine slept, or the process was stopped
WITNESSES = 12  # the peers that are asked, to learn whether we are online
NEXT_WITNESS_S = 0.1

# What answers. The chain's node may be on this machine, so it proves less than a peer does.
Reach = Literal["peers", "chain", "nothing"]


class Presence:
    def __init__(self, clock: Clock, links: Links, discovery: Discovery, chain: Chain | None) -> None:
        self._clock = clock
        self._links = links
        self._discovery = discovery
        self._chain = chain
        self._ticked_at = trio.current_time()
        self._ticked_ms = clock.now_ms()
        self._absent_at = -math.inf  # when it last woke, or was found to be offline
        self._was_offline = False

    async def run(self) -> None:
        while True:
            await trio.sleep(TICK_S)
            self._tick()

    def _tick(self) -> None:
        """Note an absence if either clock has jumped.

        The wall clock shows a laptop's sleep, and the monotonic clock shows a stopped process.
        """
        now, now_ms = trio.current_time(), self._clock.now_ms()
        if max(now - self._ticked_at, (now_ms - self._ticked_ms) / 1000) > TICK_S + LATE_S:
            self._absent_at = now
        self._ticked_at, self._ticked_ms = now, now_ms

    def was_absent_since(self, when: float) -> bool:
        self._tick()
        return self._absent_at >= when

    async def is_offline(self, suspect: str) -> tuple[bool, Reach]:
        """Find out whether we are offline, when the `suspect` host has stopped answering.

        If we know no other peer, an answer from the chain counts as being online.
        """
        reach = await self.reach(suspect)
        knows_others = any(each.peer != suspect for each in self._discovery.likeliest(2))
        offline = reach == "nothing" or (reach == "chain" and knows_others)
        if offline:
            self._absent_at = trio.current_time()
        return offline, reach

    def note_online(self) -> None:
        """Note that a peer has answered. If we were offline, forget which peers were unreachable."""
        if self._was_offline:
            self._was_offline = False
            self._discovery.directory.unreachable.clear()
            self._discovery.refresh_soon()

    async def reach(self, suspect: str | None = None) -> Reach:
        """Ask peers other than the `suspect` host, and then the chain."""
        directory = self._discovery.directory
        known = self._discovery.likeliest(WITNESSES + 1)
        nearest = [directory.contact(suspect)] if suspect else known
        if any(each.addrs and all(map(is_loopback, each.addrs)) for each in nearest):
            return "peers"  # no outage of the network comes between processes of one machine
        witnesses = (partial(self._answers, each) for each in known if each.peer != suspect)
        if await stagger(witnesses, NEXT_WITNESS_S):
            self.note_online()
            return "peers"
        self._was_offline = True
        with trio.move_on_after(limits.DIAL_S), suppress(ChainError):
            if self._chain:
                await self._chain.read([])
                return "chain"
        return "nothing"

    async def _answers(self, contact: Contact) -> bool:
        with trio.move_on_after(limits.DIAL_S):
            try:
                await self._links.request(contact, Probe(addrs=()), Probed)
            except PeerError as error:
                return not isinstance(error, LinkLost)  # a refusal is an answer too
            return True
        with trio.move_on_after(limits.DIAL_S):
            await self._links.check_liveness(contact.peer)  # our address may have changed
        return False
