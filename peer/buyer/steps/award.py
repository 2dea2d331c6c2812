"""Turning a winning bid into a lease: choose how it is paid for, sign the award, and send it."""

from collections.abc import Collection
from dataclasses import dataclass

import trio
from prometheus_client import Histogram

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.ledger.schemes import choose_scheme
from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.host_client import HostClient
from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.buyer.job.store import JobStore
from meshpeer.peer.buyer.payments.budget import first_slice, require_money
from meshpeer.peer.buyer.payments.channels import Funds
from meshpeer.peer.buyer.payments.new_host_limits import NewHostLimits
from meshpeer.peer.buyer.steps.auction import Auction
from meshpeer.peer.buyer.steps.bids import ANSWER_S, SignedBid
from meshpeer.peer.buyer.steps.queue import AuctionQueue
from meshpeer.peer.buyer.steps.shortlist import Shortlister
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol.errors import PeerError
from meshpeer.protocol.leases import Award
from meshpeer.protocol.messages import AwardMessage, Busy, Done, Refunded
from meshpeer.protocol.signed import seal


@dataclass(frozen=True)
class Awarder:
    system: System
    ledger: Ledger
    store: JobStore
    hosts: HostClient
    queue: AuctionQueue
    shortlister: Shortlister
    funds: Funds | None
    new_host_limits: NewHostLimits
    auction_times: Histogram

    async def find_host(
        self, live: LiveJob, attempt: int, excluded: Collection[str]
    ) -> tuple[LeaseTerms, Link]:
        """Auction the job until one host has accepted an award."""
        excluded = {*excluded, *self.hosts_over_limit(live)}

        async def award_best(auction: Auction) -> tuple[LeaseTerms, Link] | None:
            while signed_bid := await auction.next_winner():
                if awarded := await self.award(auction, signed_bid, live, attempt):
                    return awarded
            return None

        return await self.queue.auction(
            live, attempt, lambda: {*excluded, *live.hooks.excluded_hosts()}, award_best
        )

    def hosts_over_limit(self, live: LiveJob) -> set[str]:
        """The new hosts at which the job may spend no more."""
        if self.funds is None:
            return set()
        return self.funds.new_hosts_at(self.new_host_limits.spend_limit(live.job.spec))

    async def award(
        self, auction: Auction, signed_bid: SignedBid, live: LiveJob, attempt: int, member: str | None = None
    ) -> tuple[LeaseTerms, Link] | None:
        """Offer the lease to one bidder. Returns None if it does not take it."""
        host, clock = signed_bid.host, self.system.clock
        # Otherwise the whole lease would go through a relay.
        await self.system.network.upgrade_to_direct(self.hosts.directory.contact(host))
        if signed_bid.bid.offer.price and not (self.funds and signed_bid.bid.terms):
            auction.turn_down(host, PeerError("a price, on a network without a chain"))
            return None
        # No await may come between these two, or another lease could be promised the same money.
        terms = self._sign_award(signed_bid, live, attempt)
        self.ledger.add_lease(terms, host, clock.now_ms(), member or live.job.id)
        await self.ledger.flush()
        reply: Done | Busy | Refunded
        try:
            link, reply = await self.hosts.begin(
                host, AwardMessage(award=terms.signed), Done, Busy, Refunded, within_s=ANSWER_S
            )
        except PeerError as error:
            auction.turn_down(host, error)
            self.ledger.decline_lease(terms.lease, clock.now_ms(), str(error))
            return None
        if not isinstance(reply, Done):
            self.hosts.links.give_back(link)
            self._note_refusal(auction, terms, reply)
            return None
        self.shortlister.hold(terms)
        self.auction_times.observe(trio.current_time() - auction.opened_at)
        self.store.save_auction(live.job.root, terms.lease, auction.bid_log(signed_bid))
        return terms, link

    def _sign_award(self, signed_bid: SignedBid, live: LiveJob, attempt: int) -> LeaseTerms:
        bid, spec, mesh = signed_bid.bid, live.job.spec, self.system.mesh
        max_cost = first_slice(self.ledger, live, require_money(self.ledger, live), bid.offer.rate)
        scheme = choose_scheme(bid.offer.rate, spec.prepay_ms, spec.lease_timeout_ms, max_cost)
        channel = None
        if bid.offer.price and self.funds and bid.terms:
            channel = self.funds.channel(signed_bid.host, bid.terms, scheme)
        award = Award(
            bid=signed_bid.signed,
            job=live.job.root,
            attempt=attempt,
            max_cost=max_cost,
            timeout_ms=spec.lease_timeout_ms,
            channel=channel,
            prepay=scheme.prepayment,
            role=spec.traits.role,
            port=spec.port,
        )
        return LeaseTerms.of(mesh, seal(mesh, self.system.identity, award))

    def _note_refusal(self, auction: Auction, terms: LeaseTerms, reply: Busy | Refunded) -> None:
        host = terms.provider
        if isinstance(reply, Busy):
            auction.note_busy(host)
        elif self.funds and terms.channel and self.funds.retire(terms):
            auction.ask_again(host, terms.bid)
        else:
            auction.turn_down(host, PeerError("closing a channel that was never opened"))
        why = "another buyer was first" if isinstance(reply, Busy) else "the host had closed the channel"
        self.ledger.decline_lease(terms.lease, self.system.clock.now_ms(), why)
