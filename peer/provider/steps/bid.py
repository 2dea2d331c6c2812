"""Whom a provider serves, what it bids, and which awards it takes."""

from collections import Counter
from functools import partial

import trio

from meshpeer.ledger.receipts import Deal
from meshpeer.market.matching import machine_miss, runtime_miss
from meshpeer.market.rate_limit import Rate, Rations
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.provider.context import Premises
from meshpeer.protocol import limits
from meshpeer.protocol.deals import Bid
from meshpeer.protocol.errors import PeerFault, Refused
from meshpeer.protocol.messages import Ask, Busy, Hire, Quote
from meshpeer.protocol.records import Machine
from meshpeer.protocol.signed import seal

# Leases that end with nothing paid, or with work unpaid.
UNPAID_OF_BUYER, UNPAID_OF_STRANGERS = Rate(20, 180_000), Rate(60, 60_000)
UNPAID_SHARE_ONE_IN = 5


class Bidding:
    def __init__(self, premises: Premises, machine: Machine) -> None:
        self._machine = machine
        self.answers: Counter[str] = Counter()
        self.leaving = False
        self._premises = premises
        self._unpaid = Rations(UNPAID_OF_BUYER, UNPAID_OF_STRANGERS)

    def _refuse(self, tally: str, reason: str) -> Refused:
        self.answers[tally] += 1
        return Refused(reason)

    def admit(self, buyer: str, price: int, family: str | None = None) -> None:
        premises, policy = self._premises, self._premises.policy
        if self.leaving or premises.stock.draining:
            raise self._refuse("draining", "it is shutting down")
        # A plain process cannot hold a stranger, and nobody means to give GPUs to the whole world.
        closed = policy.allow or premises.runtime_for(family).name == "process" or price == 0
        if buyer in policy.deny or (closed and buyer not in policy.allow):
            raise self._refuse("not_allowed", "you are not on its allow list")
        if price and premises.till and (premises.till.lookout.short_of_gas or premises.till.lookout.unsafe):
            raise self._refuse("cannot_claim", "it lacks the gas or the chain to claim payments")
        if buyer not in policy.allow and not self._unpaid.has(
            buyer, monotonic_ms(), known=premises.knows(buyer)
        ):
            raise self._refuse("rationed", "too many of its leases went unpaid lately")

    def note_unpaid(self, deal: Deal, held_ms: int) -> None:
        """A long hold counts for more, so that strangers get a small share of the GPUs' time at most."""
        stock = self._premises.stock
        among = stock.devices if deal.bid.runtime == "browser" else stock.own
        host_ms = held_ms * deal.bid.offer.count // max(len(among), 1)
        rations = max(1, host_ms * UNPAID_SHARE_ONE_IN // UNPAID_OF_STRANGERS.every_ms)
        self._unpaid.spend(
            deal.buyer, monotonic_ms(), known=self._premises.knows(deal.buyer), rations=rations
        )

    async def bid(self, link: Link, ask: Ask) -> None:
        premises, stock, world = self._premises, self._premises.stock, self._premises.world

        runtime, available = premises.runtime_for(ask.need.family), partial(stock.bid_for, ask.need)
        fitting = stock.fitting(ask.need)
        self.admit(link.peer, min((offer.price for offer in fitting), default=1), ask.need.family)
        if not fitting or (runtime.name == "browser" and ask.need.count > 1):
            raise self._refuse("no_fit", "it has nothing that fits")
        share = runtime.share(self._machine, ask.need.count)
        if miss := machine_miss(ask.need, share) or runtime_miss(
            ask.need,
            container=runtime.name == "container",
            encloses=bool(runtime.enclosure),
            internet=runtime.internet,
        ):
            raise self._refuse("no_fit", miss.reason)
        if ask.need.wired and runtime.enclosure == "ports":
            raise self._refuse("no_fit", "running no job of several nodes")
        if not (ask.browsing or available()):
            stock.note_wanted(ask.need, trio.current_time())
        if ask.wait_ms:
            with trio.move_on_after(ask.wait_ms / 1000):
                await stock.changed.until(available)
        offer = available()
        self.answers["bid" if offer else "busy"] += not (ask.browsing or ask.wait_ms)
        if offer is None:
            return await link.send(Busy())
        now_ms = world.clock.now_ms()
        bid = Bid(
            buyer=link.peer,
            nonce=ask.nonce,
            offer=offer,
            terms=premises.terms,
            issued_ms=now_ms,
            expires_ms=now_ms + limits.BID_LIFE_MS,
            runtime=runtime.name,
            internet=runtime.internet,
            start_ms=premises.start_ms,
            machine=share,
        )
        return await link.send(Quote(bid=seal(world.mesh, world.identity, bid)))

    def check_award(self, buyer: str, hire: Hire) -> Deal:
        premises, world = self._premises, self._premises.world
        deal = Deal.verified(world.mesh, hire.award)
        if (deal.buyer, deal.provider) != (buyer, world.identity.id):
            raise PeerFault("the award is between other peers")
        self.admit(buyer, deal.bid.offer.price, deal.bid.offer.gpu.family)
        if deal.bid.expires_ms <= world.clock.now_ms():
            raise Refused("the bid has expired")
        if premises.ledger.has_lease(deal.lease):
            raise PeerFault("the bid was already awarded")
        if (deal.award.port or deal.award.role == "node") and not premises.runtime_of(deal).enclosure:
            raise Refused("it has no private network for a job")
        if deal.award.role == "node" and premises.runtime.enclosure == "ports":
            raise Refused("it runs no job of several nodes")
        if deal.prepaid_ms > limits.PREPAY_MS + limits.RECEIPT_EVERY_MS and deal.award.prepay > 1:
            raise Refused("it takes prepayment for 7 days at most")
        return deal
