"""The interface to the chain. Every method raises a ChainError where it cannot be done.

Readings are of the newest block that has its confirmations. A transaction returns its hash once it has
them too, and goes on without its caller: through a cancellation, a time-out or a restart.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.leases import ChannelConfig, Deposit, Transfer, Voucher

CLAIM_ROWS = 100


class ChainDown(ChainError):
    """No node gives a usable answer."""


class Rejected(ChainError):
    """The contract would refuse the transaction, so it was not sent."""


class LacksGas(ChainError):
    """The key cannot pay for the transaction, so it was not sent."""


class Unsuccessful(ChainError):
    """The transaction was sent, and has failed or is still waiting. Only this error can have cost gas."""


class OnChain(NamedTuple):
    balance: int = 0  # includes what was claimed
    claimed: int = 0
    withdrawal_s: int = 0  # when the payer began one that is still pending
    refunds: int = 0


class ChainView(NamedTuple):
    time_s: int  # the chain's own, so that no node's clock matters
    channels: dict[bytes, OnChain]


class Gas(NamedTuple):
    address: str  # that pays for this node's transactions
    balance_wei: int
    price_wei: int
    priced_out: bool = False  # the chain wants more than we may offer

    @property
    def affordable(self) -> int:
        return self.balance_wei // max(self.price_wei, 1)


class Claim(NamedTuple):
    config: ChannelConfig
    voucher: Voucher
    total: int  # no more than the voucher


class Chain(Protocol):
    async def read(self, channels: Sequence[bytes]) -> ChainView: ...

    async def balance(self, address: str) -> int: ...

    async def unsettled(self, receiver: str) -> int:
        """Claimed for the receiver, and not yet paid out."""

    async def opened_by(self, payer: str, since_s: int) -> list[ChannelConfig]: ...

    async def gas(self) -> Gas: ...

    async def push_pending(self) -> None:
        """Push on with the transactions that nobody waits for. Raises while they cannot get through."""

    async def catch_up(self) -> None:
        """Wait for every transaction that was sent before."""

    async def deposit(self, config: ChannelConfig, deposit: Deposit) -> str:
        """Safe to repeat."""

    async def transfer(self, transfer: Transfer) -> str:
        """Safe to repeat."""

    def transferred(self, transfer: Transfer) -> str | None:
        """The hash of our own transaction that made it."""

    async def is_used(self, transfer: Transfer) -> bool:
        """Whether any transfer with its payer and nonce was made, whoever submitted it."""

    async def claim(self, rows: Sequence[Claim]) -> str:
        """All rows or none."""

    async def settle(self, receiver: str) -> str: ...

    async def refund(self, config: ChannelConfig, amount: int) -> str: ...

    async def begin_withdrawal(self, config: ChannelConfig, amount: int) -> str: ...

    async def finish_withdrawal(self, config: ChannelConfig) -> str: ...
