"""Winding a host up for good. Each step can be repeated, so a retirement that fails can be run again."""

from typing import Any

from meshpeer.ledger.chain import Rejected
from meshpeer.ledger.eip712 import checksummed
from meshpeer.ledger.store import Ledger
from meshpeer.peer.provider.payments.channels import ProviderChannels
from meshpeer.peer.provider.payments.earnings import totals
from meshpeer.peer.provider.provider import Provider
from meshpeer.protocol.errors import ChainError, MeshError


async def retire(provider: Provider, gas_to: str | None) -> dict[str, Any]:
    """The gas goes last, since every other step may need some."""
    if not provider.inventory.draining:
        raise MeshError("The host must be drained first.")
    await provider.until_idle()  # which includes each lease's last payment
    await provider.caches.tidy(everything=True)
    await provider.backends.default.runtime.retire()
    done = {"paid_out": 0, "refunded": 0, "gas_wei": 0, "gas_to": None, "uncollected": len(provider.leases)}
    return (
        done | await _wind_up_money(provider.ledger, provider.channels, gas_to) if provider.channels else done
    )


async def _wind_up_money(ledger: Ledger, channels: ProviderChannels, gas_to: str | None) -> dict[str, Any]:
    payout = channels.terms.receiver
    _, unclaimed = totals(ledger)
    done = {
        "paid_out": unclaimed + await channels.chain.unsettled(payout),
        "refunded": sum(account.free for account in ledger.accounts.values()),
        "gas_to": checksummed(gas_to or payout),
    }
    try:
        await channels.settlement.close_all()
    except ChainError as error:
        raise MeshError(f"{error} The host is drained, and has kept its gas. Run this again later.") from None
    try:
        return done | {"gas_wei": await channels.chain.send_all_gas(gas_to or payout)}
    except Rejected:
        raise MeshError(
            f"All is paid out, but {done['gas_to']} takes no ETH. Give another --gas-to."
        ) from None
