"""Reaching a lease's host again, for as long as that is worth it."""

from contextlib import suppress

import trio

from meshpeer.ledger.receipts import Deal, Tally
from meshpeer.peer.buyer.desk import Desk
from meshpeer.peer.buyer.jobs import LiveJob
from meshpeer.peer.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import is_relayed
from meshpeer.protocol.errors import ChainError, LinkLost, PeerError, RelayLost
from meshpeer.protocol.messages import Abandon, Done, Resume, Started, Unstarted

LEAST_S, MOST_S = 3, 300
RELAYED_S = 15  # two connections are checked and made, not one
NEW_RELAY_S = 60  # for a host to notice that its relay is dead, and to take another
ABANDON_EVERY_S = 5
COLLECT_S = 60  # for a host that holds outputs which are already paid for


def _is_prepaid(desk: Desk, deal: Deal) -> bool:
    return bool(deal.award.prepay and deal.channel and desk.ledger.accounts[deal.channel].signed)


def _patience_s(tally: Tally, least_s: float, prepaid: bool) -> float:
    """A tenth of the work that would be lost. Of a prepaid job we may not know how much that is."""
    least_s = max(least_s, COLLECT_S if tally.ending else LEAST_S)
    return MOST_S if prepaid else min(max(tally.billed_ms / 10_000, least_s), MOST_S)


async def _is_offline(desk: Desk, tally: Tally) -> bool:
    """A prepaid job is not given up while the chain is silent too, since the fault is then likely ours."""
    if not (desk.funds and _is_prepaid(desk, tally.deal)):
        return False
    with trio.move_on_after(limits.SILENCE_S), suppress(ChainError):
        await desk.funds.sightings.refresh_all([])
        return False
    return True


async def redial(
    desk: Desk, live: LiveJob, tally: Tally, outputs_seen: int, least_s: float
) -> tuple[Link, bool]:
    """Also returns whether the job has started."""
    floor, host, network = desk.floor, tally.deal.provider, desk.floor.world.network
    relayed = is_relayed(floor.directory.contact(host).addrs)
    prepaid = _is_prepaid(desk, tally.deal)
    patience_s = _patience_s(tally, max(least_s, RELAYED_S * relayed), prepaid)
    resume = Resume(lease=tally.deal.lease, outputs_seen=outputs_seen, receipts_seen=tally.count)
    began, live.path = trio.current_time(), "lost; redialling"
    deadline = began + patience_s
    while trio.current_time() < deadline:
        try:
            with trio.move_on_at(deadline):
                await floor.links.doubt(host)
                contact = floor.directory.contact(host)
                answer: Started | Unstarted
                link, answer = await floor.links.begin(
                    contact, resume, Started, Unstarted, within_s=limits.SILENCE_S
                )
                floor.nursery.start_soon(network.shorten, contact)  # the lease moves over at its next receipt
                return link, isinstance(answer, Started)
        except LinkLost as error:
            live.path = f"lost; redialling: {error}"
            if isinstance(error, RelayLost):
                deadline = max(deadline, began + NEW_RELAY_S)
                floor.refresh_soon()
        with live.interruptible():
            if await _is_offline(desk, tally):
                deadline = trio.current_time() + patience_s
            await trio.sleep(10 if prepaid else min(patience_s / 10, 1))
    floor.directory.unreachable.add(host)
    raise LinkLost("the host stopped answering")


async def abandon(desk: Desk, deal: Deal, after_s: float = ABANDON_EVERY_S) -> None:
    """Tell a host that comes back late, so that its GPUs need not wait out the hold."""
    floor = desk.floor
    with trio.move_on_after(limits.HOLD_MS / 1000), suppress(PeerError):
        while True:
            await trio.sleep(after_s)
            after_s = ABANDON_EVERY_S
            with suppress(LinkLost):
                await floor.links.request(
                    floor.directory.contact(deal.provider), Abandon(lease=deal.lease), Done
                )
                floor.directory.unreachable.discard(deal.provider)
                return
