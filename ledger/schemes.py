"""The ways in which a lease is paid for. One is chosen from the award, and all other code asks it."""

from dataclasses import dataclass
from typing import ClassVar

from meshpeer.ledger.accounts import ChannelKind
from meshpeer.ledger.eip712 import checksummed
from meshpeer.protocol.leases import Award


@dataclass(frozen=True)
class PaymentScheme:
    prepayment: int = 0  # signed for before the start, on a channel that no other lease uses

    channel_kind: ClassVar[ChannelKind] = "metered"
    # Whether a buyer's agent follows the lease. Only an agent tops up, fetches snapshots or moves a job.
    has_agent: ClassVar[bool] = True

    def required_deposit(self, credit: int) -> int:
        """What the channel must hold before the start. `credit` is the rent that the host will lend."""
        return credit

    def owed_on_channel(self, owed_before: int, paid: int, billed: int) -> int:
        """What a voucher must cover, when it raises this lease's payments from `paid` to `billed`."""
        return owed_before + billed - paid

    def customer(self, buyer: str) -> str:
        """The name under which the provider's books list the lease."""
        return buyer


class Metered(PaymentScheme):
    """Each receipt is paid with a voucher, on a channel that other leases share. A free lease has none."""


class Prepaid(PaymentScheme):
    """One voucher covers the job ahead, so that its agent may go offline. The rest is refunded."""

    channel_kind: ClassVar[ChannelKind] = "prepaid"

    def required_deposit(self, credit: int) -> int:
        return self.prepayment

    def owed_on_channel(self, owed_before: int, paid: int, billed: int) -> int:
        return billed


@dataclass(frozen=True)
class HttpSale(Prepaid):
    """A fixed time that an x402 client bought over HTTP. The host signs in the place of an agent."""

    payer: str = ""

    channel_kind = "http"
    has_agent = False

    def customer(self, buyer: str) -> str:
        return checksummed(self.payer)


def scheme_of(award: Award) -> PaymentScheme:
    if award.outright:
        return HttpSale(award.prepay, award.outright)
    return Prepaid(award.prepay) if award.prepay else Metered()
