"""Reaching a lease's host again, for as long as that is worth it."""

from contextlib import suppress

import trio

from meshpeer.ledger.receipts import LeaseTerms, ReceiptChain
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import LiveJob
from meshpeer.peer.concurrency import race
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import is_relayed
from meshpeer.protocol.errors import LinkLost, PeerError, RelayLost
from meshpeer.protocol.messages import Abandon, Done, Resume, Started, Unstarted

LEAST_S, MOST_S = 3, 300
RELAYED_S = 15  # two connections are checked and made, not one
NEW_RELAY_S = 60  # for a host to notice that its relay is dead, and to take another
ABANDON_EVERY_S = 5
COLLECT_S = 600  # for a host that holds outputs which are already paid for
EARLY_SHARE = 0.7
OFFLINE = "paused: neither the host nor any other peer can be reached. Is this machine online?"


def _is_prepaid(context: BuyerContext, terms: LeaseTerms) -> bool:
    return bool(terms.scheme.prepayment and terms.channel and context.ledger.accounts[terms.channel].signed)


class OutOfReach(LinkLost):
    """The host did not answer, and nor did any other peer."""


class HostLost(LinkLost):
    """The host did not answer, while the agent was awake and others did."""


def _patience_s(receipt_chain: ReceiptChain, least_s: float, prepaid: bool) -> float:
    """A tenth of the work that would be lost. Of a prepaid job we may not know how much that is."""
    if receipt_chain.ending:  # all of it is done and paid for, so waiting is better than running it again
        return max(receipt_chain.billed_ms / 1000, COLLECT_S)
    return MOST_S if prepaid else min(max(receipt_chain.billed_ms / 10_000, least_s, LEAST_S), MOST_S)


async def redial(
    context: BuyerContext, live: LiveJob, receipt_chain: ReceiptChain, outputs_seen: int, least_s: float
) -> tuple[Link, bool]:
    """Also returns whether the job has started. Time in which we were asleep or offline does not count."""
    market, host, presence = context.market, receipt_chain.terms.provider, context.market.presence
    relayed = is_relayed(market.directory.contact(host).addrs)
    patience_s = _patience_s(
        receipt_chain, max(least_s, RELAYED_S * relayed), _is_prepaid(context, receipt_chain.terms)
    )
    resume = Resume(
        lease=receipt_chain.terms.lease, outputs_seen=outputs_seen, receipts_seen=receipt_chain.count
    )
    first_began, ended_online = trio.current_time(), False
    while True:
        began = trio.current_time()
        resumed, was_online = await _try_for(
            context, live, host, resume, min(patience_s, limits.KEEP_OUTPUTS_S)
        )
        if resumed:
            presence.note_online()
            return resumed
        with live.interruptible():
            offline, reach = await presence.is_offline(host)
        waited_s = trio.current_time() - first_began
        if reach == "peers":
            give_up = (was_online or ended_online) and not presence.was_absent_since(began)
        else:
            give_up = waited_s > (MOST_S if reach == "chain" else limits.KEEP_OUTPUTS_S)
        ended_online = reach == "peers"  # so the next round begins online
        if offline and give_up:
            raise OutOfReach("the host stopped answering, and so did all other peers")
        if give_up:
            market.directory.unreachable.add(host)
            raise HostLost("the host stopped answering")
        if offline and live.job.state != "queued" and live.job.last_event != "go_offline":
            live.job.transition("go_offline", OFFLINE)
            context.store.save(live.job)
            live.emit_event("paused", OFFLINE)


async def _try_for(
    context: BuyerContext, live: LiveJob, host: str, resume: Resume, patience_s: float
) -> tuple[tuple[Link, bool] | None, bool]:
    """The new link, if there is one; and whether another peer answered early on, so that the dials count."""
    began, resumed, was_online = trio.current_time(), list[tuple[Link, bool]](), False

    async def dial() -> None:
        if answered := await _dial_until(context, live, host, resume, began + patience_s):
            resumed.append(answered)

    async def check_network() -> None:
        nonlocal was_online
        reach = await context.market.presence.reach(host)
        was_online = reach == "peers" and trio.current_time() - began <= patience_s * EARLY_SHARE
        await trio.sleep_forever()

    await race(dial, check_network)
    return next(iter(resumed), None), was_online


async def _dial_until(
    context: BuyerContext, live: LiveJob, host: str, resume: Resume, deadline: float
) -> tuple[Link, bool] | None:
    market, began = context.market, trio.current_time()
    pause_s = 10 if live.job.spec.prepay_ms else min((deadline - began) / 10, 1)
    live.path = "lost; redialling"
    while trio.current_time() < deadline:
        try:
            with trio.move_on_at(deadline):
                await market.links.check_liveness(host)
                contact = market.directory.contact(host)
                answer: Started | Unstarted
                link, answer = await market.links.begin(
                    contact, resume, Started, Unstarted, within_s=limits.SILENCE_S
                )
                # The lease moves over to a direct path at its next receipt.
                market.nursery.start_soon(market.system.network.upgrade_to_direct, contact)
                return link, isinstance(answer, Started)
        except LinkLost as error:
            live.path = f"lost; redialling: {error}"
            if isinstance(error, RelayLost):
                deadline = max(deadline, began + NEW_RELAY_S)
                market.refresh_soon()
        with live.interruptible():
            await trio.sleep(pause_s)
    return None


async def abandon(context: BuyerContext, terms: LeaseTerms, after_s: float = ABANDON_EVERY_S) -> None:
    """Tell a host that comes back late, so that its GPUs need not wait out the hold."""
    market = context.market
    with trio.move_on_after(limits.HOLD_MS / 1000), suppress(PeerError):
        while True:
            await trio.sleep(after_s)
            after_s = ABANDON_EVERY_S
            with suppress(LinkLost):
                await market.links.request(
                    market.directory.contact(terms.provider), Abandon(lease=terms.lease), Done
                )
                market.directory.unreachable.discard(terms.provider)
                return
