"""Ending a lease: in our ledger, and at its host."""

from contextlib import suppress

import trio

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.host_client import HostClient
from meshpeer.peer.buyer.payments.channels import Funds
from meshpeer.peer.buyer.steps.shortlist import Shortlister
from meshpeer.peer.interfaces.clock import Clock
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, PeerError
from meshpeer.protocol.messages import Abandon, Done, Release

ABANDON_EVERY_S = 5


class Releaser:
    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        funds: Funds | None,
        hosts: HostClient,
        shortlister: Shortlister,
        nursery: trio.Nursery,
    ) -> None:
        self._clock = clock
        self._ledger = ledger
        self._funds = funds
        self._hosts = hosts
        self._shortlister = shortlister
        self._nursery = nursery

    def end(self, terms: LeaseTerms, reason: str, *, declined: bool = False) -> None:
        """Enter the lease's end in the ledger, and free what it reserved. It may be called twice."""
        if declined:
            self._ledger.decline_lease(terms.lease, self._clock.now_ms(), reason)
        else:
            self._ledger.end_lease(terms.lease, self._clock.now_ms(), reason)
        self._shortlister.release_hold(terms)
        if self._funds and terms.channel:
            self._funds.release(terms)

    async def tell_host(self, terms: LeaseTerms, link: Link) -> None:
        """Let the host delete the job's folder. Nobody waits for its answer."""
        with trio.move_on_after(1), suppress(LinkLost):
            await link.send(Release())
        self._nursery.start_soon(self._confirm_release, terms, link)

    async def _confirm_release(self, terms: LeaseTerms, link: Link) -> None:
        """Try again if the link is cut just now. Otherwise the host would keep the folder for a day."""
        try:
            with self._hosts.finishing(link):
                await link.receive(Done)
        except PeerError:
            await self.abandon(terms)

    def abandon_soon(self, terms: LeaseTerms, after_s: float = 0) -> None:
        self._nursery.start_soon(self.abandon, terms, after_s)

    async def abandon(self, terms: LeaseTerms, after_s: float = 0) -> None:
        """Tell the host that we have left the lease, as soon as it answers. That frees its GPUs sooner."""
        with trio.move_on_after(limits.HOLD_MS / 1000), suppress(PeerError):
            await trio.sleep(after_s)
            while True:
                with suppress(LinkLost):
                    await self._hosts.request(terms.provider, Abandon(lease=terms.lease), Done)
                    self._hosts.directory.unreachable.discard(terms.provider)
                    return
                await trio.sleep(ABANDON_EVERY_S)
