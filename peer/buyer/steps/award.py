"""From a job to a lease: queue, auction, award."""

import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import trio

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.market.matching import Demand
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import LiveJob, Stopped
from meshpeer.peer.buyer.payments.budget import first_slice, unpromised
from meshpeer.peer.buyer.steps.auction import ANSWER_S, Auction, SignedBid
from meshpeer.peer.concurrency import race
from meshpeer.peer.discovery.service import Discovery
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.errors import PeerError
from meshpeer.protocol.leases import Award
from meshpeer.protocol.messages import Ask, AwardMessage, BidMessage, Busy, Done, Refunded
from meshpeer.protocol.money import format_usdc, rent
from meshpeer.protocol.signed import seal
from meshpeer.protocol.text import counted

T = TypeVar("T")
Take = Callable[[Auction], Awaitable[T | None]]
Excluded = Callable[[], Collection[str]]

WATCHED_HOSTS = 16
LOOK_AGAIN_S = 10
ROUNDS_AT_ONCE = 10  # then one a second, in case a host keeps saying that it is free and then that it is not


@dataclass
class Queue:
    """Jobs that want the same thing take turns, so only the first bothers the hosts."""

    turn: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)
    jobs: list[LiveJob] = field(default_factory=list)
    reason: str | None = None
    give_up_at: float = math.inf


class Awarder:
    def __init__(self, context: BuyerContext, discovery: Discovery) -> None:
        self._market, self._ledger, self._store, self._funds = (
            context.market,
            context.ledger,
            context.store,
            context.funds,
        )
        self._discovery, self._timings = discovery, context.timings
        self._queues: dict[tuple[Demand, int], Queue] = {}

    async def warm(self) -> None:
        await self._discovery.warm()

    async def find_host(
        self, live: LiveJob, attempt: int, excluded: Collection[str]
    ) -> tuple[LeaseTerms, Link]:
        async def take(auction: Auction) -> tuple[LeaseTerms, Link] | None:
            while signed_bid := await auction.next_winner():
                if awarded := await self.award(auction, signed_bid, live, attempt):
                    return awarded
            return None

        return await self.auction(live, attempt, lambda: {*excluded, *live.workload.excluded_hosts()}, take)

    async def auction(self, live: LiveJob, attempt: int, excluded: Excluded, take: Take[T]) -> T:
        """In its turn, round after round, until `take` has what it wants of one."""
        wanted = live.job.spec.demand, live.job.spec.nodes
        queue = self._queues.setdefault(wanted, Queue())
        queue.jobs.append(live)
        try:
            self._say_queued([live], queue.reason)
            async with queue.turn:
                await self._discovery.warm()
                return await self._auction_until_awarded(queue, live, attempt, excluded, take)
        finally:
            queue.jobs.remove(live)
            if not queue.jobs:
                del self._queues[wanted]

    async def _auction_until_awarded(
        self, queue: Queue, live: LiveJob, attempt: int, excluded: Excluded, take: Take[T]
    ) -> T:
        demand, refreshed, rounds = live.job.spec.demand, False, 0
        while True:
            auction = Auction(self._market, demand, live.job.spec.dir, excluded(), attempt)
            if awarded := await take(auction):
                queue.reason, queue.give_up_at = None, math.inf
                return awarded
            if auction.busy:
                queue.reason = f"waiting for a free GPU: {counted(len(auction.busy), 'matching host')} busy"
                self._say_queued(queue.jobs, queue.reason)
                refreshed, rounds, queue.give_up_at = False, rounds + 1, math.inf
                await trio.sleep(rounds > ROUNDS_AT_ONCE)
                await self._wait_for_room(demand, auction.busy)
            elif not auction.whole and (rounds := rounds + 1) < ROUNDS_AT_ONCE:
                continue  # those that let us down now go to the back
            elif not refreshed:
                await self._discovery.refresh()
                refreshed = True
            elif not live.job.reason:
                raise Stopped("no_host", self._no_match(auction))
            elif await self._market.presence.reach() == "nothing":  # so the hosts may all be well
                queue.give_up_at, queue.reason = math.inf, "waiting for the network: no peer can be reached"
                self._say_queued(queue.jobs, queue.reason)
                await trio.sleep(LOOK_AGAIN_S)
            elif trio.current_time() >= queue.give_up_at:
                raise Stopped("no_host", f"The hosts that matched have gone. {self._no_match(auction)}")
            else:  # it has run or queued, so there was a host for it, which may only be restarting
                queue.give_up_at = min(queue.give_up_at, trio.current_time() + limits.RESTART_S)
                queue.reason = f"waiting up to {limits.RESTART_S} s for a matching host to come back"
                self._say_queued(queue.jobs, queue.reason)
                with trio.move_on_after(LOOK_AGAIN_S):
                    await self._market.directory.changed.wait()

    def require_money(self, live: LiveJob) -> int:
        spec, free = live.job.spec, unpromised(self._ledger, live)
        if spec.budget and free <= 0:
            how = (
                "is prepaid to hosts that failed" if spec.prepay_ms else "went on attempts that hosts failed"
            )
            raise Stopped(
                "budget",
                f"The budget of {format_usdc(spec.budget)} USDC {'is spent' if live.parent else how}.",
            )
        return free

    def _no_match(self, auction: Auction) -> str:
        directory = self._market.directory
        if self._discovery.problem and all(
            x.signed.signer in directory.unreachable for x in directory.selling()
        ):
            local = self._market.system.mesh.is_devnet and not self._market.system.network.lan
            advice = " Start one with `meshctl devnet up`." if local else ""
            return f"No peer of this network can be reached: {self._discovery.problem}.{advice}"
        return auction.explanation()

    def _say_queued(self, jobs: list[LiveJob], reason: str | None) -> None:
        for live in jobs:
            if reason and live.job.reason != reason:
                live.job.transition("wait", reason)
                self._store.save(live.job)
                live.emit_event("queued", f"queued, {reason}")

    async def award(
        self, auction: Auction, signed_bid: SignedBid, live: LiveJob, attempt: int, member: str | None = None
    ) -> tuple[LeaseTerms, Link] | None:
        system, peer, bid = self._market.system, signed_bid.signed.signer, signed_bid.bid
        contact = self._market.directory.contact(peer)
        await system.network.upgrade_to_direct(contact)  # or the whole lease would go through a relay
        channel, spec, prepay = None, live.job.spec, 0
        timeout_ms = (None if spec.parallel else spec.timeout_ms) or limits.DURATION_MS  # or it is a trial's
        # With no await until the lease is entered, so that no other is promised the same money.
        max_cost = first_slice(self._ledger, live, self.require_money(live), bid.offer.rate)
        if bid.offer.price:
            if not (self._funds and bid.terms):
                auction.turn_down(peer, PeerError("a price, on a network without a chain"))
                return None
            if spec.prepay_ms:
                prepay = min(max(rent(bid.offer.rate, min(spec.prepay_ms, timeout_ms)), 1), max_cost)
            channel = self._funds.channel(peer, bid.terms, "prepaid" if prepay else "metered")
        award = Award(
            bid=signed_bid.signed,
            job=live.job.root,
            attempt=attempt,
            max_cost=max_cost,
            timeout_ms=timeout_ms,
            channel=channel,
            prepay=prepay,
            role="node" if spec.nodes > 1 else live.workload.role,
            port=spec.port,
        )
        terms = LeaseTerms.of(system.mesh, seal(system.mesh, system.identity, award))
        self._ledger.add_lease(terms, peer, system.clock.now_ms(), member or live.job.id)
        await self._ledger.flush()
        reply: Done | Busy | Refunded
        try:
            link, reply = await self._market.links.begin(
                contact, AwardMessage(award=terms.signed), Done, Busy, Refunded, within_s=ANSWER_S
            )
        except PeerError as error:
            auction.turn_down(peer, error)
            self._ledger.decline_lease(terms.lease, system.clock.now_ms(), str(error))
            return None
        if isinstance(reply, Done):
            self._market.shortlister.hold(terms)
            self._timings.auction.observe(trio.current_time() - auction.opened_at)
            self._store.save_auction(live.job.root, terms.lease, auction.bid_log(signed_bid))
            return terms, link
        self._market.links.give_back(link)
        if isinstance(reply, Busy):
            auction.busy.append(peer)
            self._market.shortlister.found_busy(peer)
        elif self._funds and channel and self._funds.retire(terms):
            auction.ask_again(peer, bid.offer)
        else:
            auction.turn_down(peer, PeerError("closing a channel that was never opened"))
        why = "another buyer was first" if isinstance(reply, Busy) else "the host had closed the channel"
        self._ledger.decline_lease(terms.lease, system.clock.now_ms(), why)
        return None

    async def _wait_for_room(self, demand: Demand, busy: list[str]) -> None:
        """A busy host holds the question open, and answers when GPUs come free."""
        market = self._market

        async def watch(peer: str) -> None:
            ask = Ask(nonce=market.system.clock.random(16), need=demand.need, wait_ms=limits.WAIT_FOR_ROOM_MS)
            with suppress(PeerError):
                await market.links.request(market.directory.contact(peer), ask, BidMessage, Busy)

        await race(market.directory.changed.wait, *(partial(watch, peer) for peer in busy[:WATCHED_HOSTS]))
