"""Asking peers for the time, whether they can call us, and which relays they know."""

import heapq
from typing import NamedTuple

import trio

from meshpeer.market.rate_limit import Rate, RateLimiter
from meshpeer.peer.discovery.service import PULL_TRIES, Discovery
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.messaging.link import Link, Links
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import is_public_ip, is_relayed
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import PeerError, Refused
from meshpeer.protocol.messages import Probe, Probed

PEERS_ASKED = 4
PROBES_OF_SOURCE = Rate(100, 1000)


class Answer(NamedTuple):
    ahead_ms: int  # how far our clock is ahead of the peer's
    near: bool  # on a private network with us, so it says nothing of the internet
    probed: Probed


class Summary(NamedTuple):
    ahead_ms: list[int]
    asked: int  # the peers that answered; only those on the internet count, if there are any
    reached: int
    relays: int
    problem: str | None = None


def seen_at(answers: list[Answer]) -> list[str]:
    """The public addresses at which peers on the internet reached us."""
    far = (answer.probed.reached for answer in answers if not answer.near)
    return [addr for addr in far if addr and is_public_ip(addr)]


def summarise(answers: list[Answer], relays_held: int | None = None) -> Summary:
    """Sum up the peers' answers.

    A host that is not running holds no relay. So without `relays_held`, the relays that it could ask are
    counted.
    """
    counted = [answer for answer in answers if not answer.near] or answers
    known = {signed.signer for answer in answers for signed in answer.probed.relays}
    reached = sum(1 for answer in counted if answer.probed.reached)
    relays = len(known) if relays_held is None else relays_held
    return Summary([answer.ahead_ms for answer in answers], len(counted), reached, relays)


class Probes:
    def __init__(self, system: System, links: Links, discovery: Discovery) -> None:
        self._system = system
        self._links = links
        self._discovery = discovery
        self._rate_limiter = RateLimiter(PROBES_OF_SOURCE)
        self.problem: str | None = None  # why a peer gave no answer

    async def answer(self, link: Link, probe: Probe) -> None:
        if not self._rate_limiter.take(link.stream.source, monotonic_ms()):
            raise Refused("it has answered too many probes lately")
        clock = self._system.clock
        reached = await self._system.network.dial_back(link.peer, probe.addrs)
        salt = clock.random(8)
        relays = (listing.signed for listing in self._discovery.directory.relays())
        sample = heapq.nsmallest(
            limits.RELAYS_IN_ANSWER, relays, key=lambda each: digest(salt + each.signature)
        )
        await link.send(Probed(now_ms=clock.now_ms(), reached=reached, relays=tuple(sample)))

    async def ask(self) -> list[Answer]:
        """Probe a few peers at once.

        Only answers over a direct connection count, since a peer cannot see our address through a relay.
        """
        answers: list[Answer] = []
        network = self._system.network
        known = self._discovery.likeliest(PULL_TRIES)
        dialable = (
            each for each in known if not is_relayed(each.addrs) or any(map(is_public_ip, each.addrs))
        )
        candidates = iter(sorted(dialable, key=lambda each: is_relayed(each.addrs)))

        async def ask_one() -> None:
            for contact in candidates:
                try:
                    await network.upgrade_to_direct(contact)  # it may have called us through a relay
                    request = Probe(addrs=network.addrs)
                    link, probed = await self._links.begin(
                        contact, request, Probed, within_s=limits.SILENCE_S
                    )
                except PeerError as error:
                    self.problem = str(error)
                    continue
                self._links.give_back(link)
                if link.stream.path.startswith("direct"):
                    ahead_ms = self._system.clock.now_ms() - probed.now_ms
                    answers.append(Answer(ahead_ms, network.is_near(contact.peer), probed))
                    break

        async with trio.open_nursery() as nursery:
            for _ in range(PEERS_ASKED):
                nursery.start_soon(ask_one)
        return answers
