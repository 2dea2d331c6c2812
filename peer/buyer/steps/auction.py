"""One round of an auction: ask the likeliest hosts, and name winners until one takes the award."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import trio

from meshpeer.gpu.proof.plan import implausible, speed_of
from meshpeer.market.auction import check_bid, expected_cost, winner
from meshpeer.market.matching import Demand, explain
from meshpeer.peer.buyer.host_history import HostHistory
from meshpeer.peer.buyer.steps.presence import Presence
from meshpeer.peer.buyer.steps.shortlist import Shortlister
from meshpeer.peer.buyer.steps.verify import Proofs
from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.discovery.directory import Directory
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.messaging.link import Links
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, NoRoute, PeerError, Refused
from meshpeer.protocol.leases import Bid
from meshpeer.protocol.messages import Ask, BidMessage, Busy
from meshpeer.protocol.records import Offer
from meshpeer.protocol.signed import Signed, unseal

ASKED_AT_ONCE, ASK_OTHERS_AFTER_S = 8, 0.1  # so that dead hosts do not keep live ones from being asked
BIDS_LOGGED = 12
DEADLINE_S = 1.0  # for a better bid
ANSWER_S = 8.0  # for any bid at all


@dataclass(frozen=True)
class MarketContext:
    """What all of an agent's auctions share."""

    system: System
    links: Links
    directory: Directory
    host_history: HostHistory
    proofs: Proofs
    shortlister: Shortlister
    presence: Presence
    refresh_soon: Callable[[], None]  # the directory
    nursery: trio.Nursery  # a late answer is still read, so that its stream can be used again


class SignedBid(NamedTuple):
    signed: Signed
    bid: Bid


class Auction:
    def __init__(
        self,
        market: MarketContext,
        demand: Demand,
        folder: str | None = None,
        excluded: Collection[str] = (),
        attempt: int = 0,
        *,
        browsing: bool = False,
    ):
        self.bids: dict[str, SignedBid] = {}
        self.busy: list[str] = []
        self.shortage: str | None = None  # some hosts match, but too few
        self._market = market
        self._demand = demand
        self._folder = folder
        self._attempt, self._browsing = attempt, browsing
        self._silent: dict[str, float] = {}
        self.opened_at = self._asked_at = trio.current_time()
        self._at_once = ASKED_AT_ONCE
        self._answered = Notifier()
        self._deadline = trio.current_time() + DEADLINE_S
        listed = market.shortlister.draw_up(demand, folder, excluded, attempt)
        self._unasked, self.turned_down, self._too_expensive = (
            listed.floors,
            listed.turned_down,
            listed.too_expensive,
        )
        self.whole = listed.whole

    def _doubt(self, peer: str, offer: Offer) -> str | None:
        if not offer.price:
            return None  # taken on trust: there is nothing to be cheated of but time
        if self._market.proofs.failed_lately(peer):
            return "failing a check of its GPUs"
        listing = self._market.directory.listings.get(peer)
        advertised = (other for other in listing.record.offers if other.gpu == offer.gpu) if listing else ()
        speed = offer.benchmark.ops_per_s if offer.benchmark else 0
        if any(other.benchmark and other.benchmark.ops_per_s > speed for other in advertised):
            return "less speed than its record claims"
        return implausible(offer.gpu, offer.benchmark)

    def cost(self, peer: str, offer: Offer) -> float:
        return expected_cost(
            offer.price,
            speed_of(offer.gpu, offer.benchmark),
            self._market.host_history.of(peer, self._folder),
            self._attempt,
        )

    async def next_winner(self) -> SignedBid | None:
        while True:
            late = trio.current_time() >= self._deadline
            could_win = {} if late else self._silent | {peer: cost for cost, peer in self._unasked[-1:]}
            costs = {peer: self.cost(peer, signed_bid.bid.offer) for peer, signed_bid in self.bids.items()}
            if best := winner(costs, could_win):
                if late:
                    self._market.directory.unreachable.update(self._silent)  # until they do answer
                return self.bids.pop(best)
            self._ask_more(min(costs.values(), default=math.inf))
            if not self._silent or (late and self.busy):
                return None
            await self._wait(math.inf if late else self._deadline)

    async def _wait(self, until: float) -> None:
        widen_at = self._asked_at + ASK_OTHERS_AFTER_S if self._unasked else math.inf
        with trio.move_on_at(min(until, widen_at)):
            await self._answered.wait()
        if trio.current_time() >= widen_at:
            self._asked_at, self._at_once = trio.current_time(), self._at_once + ASKED_AT_ONCE

    async def all_bids(self) -> list[SignedBid]:
        """Hear everyone out, for a quote. The best comes first."""
        while self._ask_more() or self._silent:
            await self._wait(self._deadline if self.bids else math.inf)
            if self.bids and trio.current_time() >= self._deadline:
                self.turned_down.update(dict.fromkeys(self._silent, "not answering in time"))
                break
        return sorted(self.bids.values(), key=lambda e: self.cost(e.signed.signer, e.bid.offer))

    def ask_again(self, peer: str, offer: Offer) -> None:
        """A bid can be awarded only once."""
        self._unasked.append((self.cost(peer, offer), peer))
        self._deadline = trio.current_time() + DEADLINE_S

    def turn_down(self, peer: str, error: PeerError) -> None:
        if isinstance(error, LinkLost):
            reason = "being behind NAT with no relay" if isinstance(error, NoRoute) else "not answering"
        else:
            reason = f"{'refusing' if isinstance(error, Refused) else 'a bad bid'} ({error})"
        self.turned_down[peer] = reason

    def bid_log(self, winner: SignedBid) -> list[tuple[str, int | None, str | None]]:
        """To keep: the winner and some of the others, each with its price if it bid, and why it lost."""
        bids = sorted(self.bids.values(), key=lambda each: each.bid.offer.price)
        others = chain(
            ((e.signed.signer, e.bid.offer.price, "a higher expected cost") for e in bids if e is not winner),
            ((peer, None, "being busy") for peer in self.busy),
            (
                (peer, None, "advertising no better price")
                for peer in chain(self._silent, (p for _, p in reversed(self._unasked)))
            ),
            ((peer, None, why) for peer, why in self.turned_down.items()),
        )
        return [(winner.signed.signer, winner.bid.offer.price, None), *islice(others, BIDS_LOGGED)]

    def explanation(self) -> str:
        return self.shortage or explain(self.turned_down.values(), min(self._too_expensive, default=None))

    def _ask_more(self, to_beat: float = math.inf) -> bool:
        asked = False
        alone = not (self._silent or self.bids)
        while self._unasked and len(self._silent) < self._at_once:
            cost, peer = self._unasked[-1]
            if cost >= to_beat and not alone:
                break
            self._silent[peer] = self._unasked.pop()[0]
            self._market.nursery.start_soon(self._ask, peer)
            asked, alone = True, alone and cost == math.inf
        return asked

    async def _ask(self, peer: str) -> None:
        system, directory = self._market.system, self._market.directory
        ask = Ask(nonce=system.clock.random(16), need=self._demand.need, browsing=self._browsing)
        asked_ms = monotonic_ms()
        try:
            with trio.move_on_after(ANSWER_S) as waiting:
                reply: BidMessage | Busy = await self._market.links.request(
                    directory.contact(peer), ask, BidMessage, Busy
                )
            if waiting.cancelled_caught:
                raise LinkLost("no answer")
            directory.unreachable.discard(peer)
            if isinstance(reply, Busy):
                self.busy.append(peer)
                self._market.shortlister.found_busy(peer)
            else:
                if len(reply.bid.body) > limits.BID_BYTES:
                    raise PeerError("a bid over the limit")
                bid = unseal(system.mesh, Bid, reply.bid, peer)
                check_bid(bid, self._demand, system.identity.id, ask.nonce, monotonic_ms() - asked_ms)
                if bid.offer.gpu.simulated and not system.mesh.is_devnet:
                    raise PeerError("simulated GPUs")
                if doubt := self._doubt(peer, bid.offer):
                    raise PeerError(doubt)
                self.bids[peer] = SignedBid(reply.bid, bid)
        except PeerError as error:
            self.turn_down(peer, error)
            self._market.shortlister.found_busy(peer)
            if isinstance(error, LinkLost):
                directory.unreachable.add(peer)
        finally:
            del self._silent[peer]
            self._answered.notify_all()
