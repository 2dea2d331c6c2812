"""The interface to the chain. Every method raises a ChainError if it fails.

Reads are of the newest block that has enough confirmations. A method that sends a transaction returns
its hash once it is confirmed. The transaction outlives its caller's cancellation, time-out or restart.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from meshpeer.ledger.eip712 import checksummed
from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.leases import ChannelConfig, Deposit, Transfer, Voucher

CLAIM_ROWS = 100
PAUSED = "USDC's issuer has paused all transfers"


def blocked_text(address: str) -> str:
    return f"USDC's issuer has blocked the address {checksummed(address)}"


class ChainDown(ChainError):
    """No node gives a usable answer."""


class Rejected(ChainError):
    """The contract would refuse the transaction, so it was not sent."""


class LacksGas(ChainError):
    """The key cannot pay for the transaction, so it was not sent."""


class Unsuccessful(ChainError):
    """The transaction was sent, and has failed or is still waiting. Only this error can have cost gas."""


class OnChain(NamedTuple):
    """A channel's state in the contract."""

    balance: int = 0  # includes what was claimed
    claimed: int = 0
    withdrawal_s: int = 0  # when the payer began a withdrawal that is still pending, or 0
    refunds: int = 0


class ChainView(NamedTuple):
    time_s: int  # the chain's own time, so that no machine's clock matters
    channels: dict[bytes, OnChain]


class Gas(NamedTuple):
    address: str  # the key that pays for this node's transactions
    balance_wei: int
    price_wei: int  # on a rollup, with a share of the fee for data
    priced_out: bool = False  # the base fee is above the most that we may offer

    @property
    def affordable(self) -> int:
        """The units of gas that the balance can buy."""
        return self.balance_wei // max(self.price_wei, 1)


class Openings(NamedTuple):
    configs: list[ChannelConfig]
    first_block: int  # the oldest that was read
    first_time_s: int


class Claim(NamedTuple):
    config: ChannelConfig
    voucher: Voucher
    total: int  # no more than the voucher


class Chain(Protocol):
    async def read(self, channels: Sequence[bytes]) -> ChainView: ...

    async def balance(self, address: str) -> int: ...

    async def unsettled(self, receiver: str) -> int:
        """Return the amount that was claimed for the receiver, and is not yet paid out."""

    async def openings(self, before_block: int | None) -> Openings:
        """Find the channels that were opened in some blocks below that one, or in the newest blocks."""

    async def token_block(self, address: str) -> str | None:
        """Say why the token's issuer lets no money move to or from this address, if it does not."""

    async def refuses_signatures_of(self, config: ChannelConfig, deposit: Deposit) -> bool:
        """Check whether the deposit fails because its payer has code. USDC then ignores a plain signature."""

    async def send_all_gas(self, to: str) -> int:
        """Send the key's ETH away, less what that costs. Returns the amount in wei."""

    async def gas(self) -> Gas: ...

    async def push_pending(self) -> None:
        """Resend pending transactions, even if nobody waits for them. Raises while they are stuck."""

    async def catch_up(self) -> None:
        """Wait for every transaction that was sent before."""

    async def deposit(self, config: ChannelConfig, deposit: Deposit) -> str:
        """Submit the payer's signed deposit. Repeating the call sends nothing more."""

    async def transfer(self, transfer: Transfer) -> str:
        """Submit the payer's signed transfer. Repeating the call sends nothing more."""

    def transferred(self, transfer: Transfer) -> str | None:
        """Return the hash of our own transaction that made this transfer, if there is one."""

    async def is_used(self, transfer: Transfer) -> bool:
        """Check whether any transfer with this payer and nonce was made, whoever submitted it."""

    async def claim(self, rows: Sequence[Claim]) -> str:
        """Claim vouchers in one transaction. If one row is refused, nothing is claimed."""

    async def settle(self, receiver: str) -> str:
        """Pay out what was claimed for the receiver."""

    async def refund(self, config: ChannelConfig, amount: int) -> str: ...

    async def begin_withdrawal(self, config: ChannelConfig, amount: int) -> str: ...

    async def finish_withdrawal(self, config: ChannelConfig) -> str: ...
