"""Where leases meet channels: what they need to start, and what makes them stop."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import trio

from meshpeer.ledger.receipts import Deal, Tally
from meshpeer.ledger.vouchers import channel_id
from meshpeer.peer.concurrency import together
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.provider.lease import Lease
from meshpeer.peer.provider.payments.channels import Till
from meshpeer.protocol import limits
from meshpeer.protocol.errors import Refused
from meshpeer.protocol.messages import Close, Confirming, Done, Fund


class Lending:
    def __init__(self, till: Till, deals: Mapping[str, Deal], leases: Mapping[str, Lease]) -> None:
        self._till = till
        self._deals = deals
        self._leases = leases

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_when_unsafe)
            nursery.start_soon(self._till.settlement.run, self._in_use)
            nursery.start_soon(self._till.lookout.run)

    def _working_on(self, channel: bytes | None) -> list[Lease]:
        return [x for x in self._leases.values() if x.deal.channel == channel and x.meter.state != "stopped"]

    def _in_use(self) -> set[bytes | None]:
        settled = {name for name, lease in self._leases.items() if lease.settled}
        return {deal.channel for name, deal in self._deals.items() if name not in settled}

    def check_award(self, deal: Deal) -> None:
        self._till.check_channel(deal)
        account = self._till.account(deal)
        sharing = [other for other in self._deals.values() if other.channel == deal.channel]
        ahead = account.kind != "metered" or any(other.award.prepay for other in (deal, *sharing))
        if ahead and (sharing or self._till.knows(account)):
            raise Refused("a prepaid channel is for one lease alone")

    async def require_funds(self, deal: Deal) -> None:
        sharing = [Tally.start(deal), *(lease.paid for lease in self._working_on(deal.channel))]
        credit = sum(tally.reserve(self._till.terms.credit_ms) for tally in sharing)
        await self._till.require(deal, deal.award.prepay or credit)

    async def _stop_when_unsafe(self) -> None:
        lookout = self._till.lookout
        while True:
            await lookout.looked.wait()
            unsafe = lookout.unsafe
            for lease in self._leases.values():
                if lease.deal.channel and not lease.deal.award.outright:
                    if self._till.account(lease.deal).state != "open":
                        lease.stop("unpaid", "the buyer began to withdraw its deposit")
                    elif unsafe:
                        lease.stop("host_stopped", "it could not have claimed its payments")

    async def fund(self, link: Link, deal: Deal, request: Fund) -> None:
        await _answer_when_done(link, partial(self._till.fund, deal, request))

    async def close(self, link: Link, request: Close) -> None:
        """A lease that is still on the channel was given up by its buyer. Its last receipt comes first."""
        channel = channel_id(self._till.token.chain_id, request.config)

        async def close() -> None:
            for lease in [
                x for x in self._leases.values() if (x.deal.channel, x.deal.buyer) == (channel, link.peer)
            ]:
                lease.stop("cancelled")
                await lease.until_ended()
            await self._till.close(link.peer, request)

        await _answer_when_done(link, close)


async def _answer_when_done(link: Link, work: Callable[[], Awaitable[None]]) -> None:
    """The work goes on if the buyer leaves, so that what it sent to the chain is entered in the ledger."""
    done = trio.Event()

    async def finish() -> None:
        try:
            await work()
        finally:
            done.set()

    async def reassure() -> None:
        while True:
            with trio.move_on_after(limits.RECEIPT_EVERY_MS / 1000):
                return await done.wait()
            await link.send(Confirming())

    await together([finish, reassure])
    await link.send(Done())
