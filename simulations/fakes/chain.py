"""The channel contract and its token, as arithmetic. Signatures are checked for real."""

from collections import Counter
from collections.abc import Sequence

import trio

from meshpeer.ledger.chain import OnChain
from meshpeer.ledger.vouchers import channel_id, deposit_signer, voucher_signer
from meshpeer.protocol.deals import ChannelConfig, Deposit, Voucher
from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.signed import Token
from meshpeer.simulations.fakes.clock import SimClock


class SimContracts:
    def __init__(self, token: Token, block_s: float = 2.0) -> None:
        self.token = token
        self.block_s = block_s
        self.clock = SimClock("chain")
        self.reachable = True
        self.balances: Counter[str] = Counter()
        self.channels: dict[bytes, OnChain] = {}
        self.unsettled: Counter[str] = Counter()
        self.spent_authorizations: set[tuple[bytes, bytes]] = set()
        self.transactions: list[str] = []

    @property
    def supply(self) -> int:
        escrow = sum(channel.balance - channel.claimed for channel in self.channels.values())
        return self.balances.total() + self.unsettled.total() + escrow


class SimChain:
    """One sender's connection to the contracts."""

    def __init__(self, contracts: SimContracts, sender: str) -> None:
        self._contracts = contracts
        self._sender = sender

    async def _reach(self, seconds: float = 0.0) -> SimContracts:
        await trio.sleep(seconds)
        _require(self._contracts.reachable, "The chain does not answer.")
        return self._contracts

    def _find(self, config: ChannelConfig) -> tuple[bytes, OnChain]:
        channel = channel_id(self._contracts.token.chain_id, config)
        return channel, self._contracts.channels.get(channel, OnChain(0, 0, False))

    async def time_s(self) -> int:
        return (await self._reach()).clock.now_ms() // 1000

    async def balance(self, address: str) -> int:
        return (await self._reach()).balances[address]

    async def channel(self, channel: bytes) -> OnChain:
        return (await self._reach()).channels.get(channel, OnChain(0, 0, False))

    async def unsettled(self, receiver: str) -> int:
        return (await self._reach()).unsettled[receiver]

    async def deposit(self, config: ChannelConfig, deposit: Deposit) -> None:
        contracts = await self._reach(self._contracts.block_s)
        channel, state = self._find(config)
        _require(deposit_signer(contracts.token, config, deposit) == config.payer, "bad signature")
        _require(contracts.clock.now_ms() // 1000 < deposit.valid_before_s, "authorization out of date")
        _require((channel, deposit.salt) not in contracts.spent_authorizations, "authorization used")
        _require(0 < deposit.amount <= contracts.balances[config.payer], "balance too low")
        contracts.spent_authorizations.add((channel, deposit.salt))
        contracts.balances[config.payer] -= deposit.amount
        contracts.channels[channel] = state._replace(balance=state.balance + deposit.amount)
        contracts.transactions.append(f"deposit {deposit.amount}")

    async def claim(self, rows: Sequence[tuple[ChannelConfig, Voucher]]) -> None:
        contracts = await self._reach(self._contracts.block_s)
        for config, voucher in rows:
            channel, state = self._find(config)
            _require(self._sender in (config.receiver, config.receiver_authorizer), "not the receiver")
            if voucher.amount > state.claimed:
                signer = voucher_signer(
                    contracts.token.chain_id, voucher.model_copy(update={"channel": channel})
                )
                _require(voucher.amount <= state.balance, "claim exceeds balance")
                _require(signer == config.payer_authorizer, "bad signature")
        for config, voucher in rows:
            channel, state = self._find(config)
            contracts.unsettled[config.receiver] += max(voucher.amount - state.claimed, 0)
            contracts.channels[channel] = state._replace(claimed=max(voucher.amount, state.claimed))
        contracts.transactions.append(f"claim {len(rows)}")

    async def settle(self, receiver: str) -> None:
        contracts = await self._reach(self._contracts.block_s)
        contracts.balances[receiver] += contracts.unsettled.pop(receiver, 0)
        contracts.transactions.append("settle")

    async def refund(self, config: ChannelConfig, amount: int) -> None:
        contracts = await self._reach(self._contracts.block_s)
        channel, state = self._find(config)
        _require(self._sender in (config.receiver, config.receiver_authorizer), "not the receiver")
        _require(amount > 0, "empty refund")
        amount = min(amount, state.balance - state.claimed)
        contracts.channels[channel] = state._replace(balance=state.balance - amount)
        contracts.balances[config.payer] += amount
        contracts.transactions.append(f"refund {amount}")


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise ChainError(reason)
