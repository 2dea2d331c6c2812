"""Putting enough money into a lease's channel for its job to start."""

from meshpeer.peer.buyer.lease import BuyerLease
from meshpeer.peer.buyer.payments.channels import Funds
from meshpeer.protocol.errors import MeshError

START_ABOVE_MS = 60_000  # so that a lease which joins does not starve the others before a top-up lands


class Funder:
    def __init__(self, funds: Funds) -> None:
        self._funds = funds

    async def fund(self, lease: BuyerLease) -> None:
        """Top the channel up if it is low. If that fails, start anyway on the least that the host accepts."""
        terms = lease.terms
        lease.spend_limits.reserve_funds(lease.paid)
        wanted_ms = terms.prepaid_ms + START_ABOVE_MS
        least_ms = max(terms.prepaid_ms, terms.credit_ms)
        if self._funds.shortfall(terms, wanted_ms) <= 0:
            return
        lease.live.events.emit("funding", "funding the payment channel")
        try:
            await self._funds.top_up(terms, wanted_ms)
        except MeshError:
            if self._funds.shortfall(terms, least_ms) > 0:
                raise
