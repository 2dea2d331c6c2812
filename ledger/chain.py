"""The interface to the chain. Every method raises ChainError where it cannot be done."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from meshpeer.protocol.deals import ChannelConfig, Deposit, Voucher


class OnChain(NamedTuple):
    balance: int  # includes what was claimed
    claimed: int
    withdrawing: bool


class Chain(Protocol):
    async def time_s(self) -> int:
        """The time that the next block will have, at least."""

    async def balance(self, address: str) -> int: ...

    async def channel(self, channel: bytes) -> OnChain: ...

    async def unsettled(self, receiver: str) -> int:
        """Claimed for the receiver, and not yet paid out."""

    async def deposit(self, config: ChannelConfig, deposit: Deposit) -> None: ...

    async def claim(self, rows: Sequence[tuple[ChannelConfig, Voucher]]) -> None:
        """All rows or none."""

    async def settle(self, receiver: str) -> None: ...

    async def refund(self, config: ChannelConfig, amount: int) -> None: ...
