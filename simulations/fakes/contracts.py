"""The channel contract and its token, as arithmetic. Signatures are checked for real."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import trio

from meshpeer.ledger.chain import Claim, OnChain, Rejected
from meshpeer.ledger.vouchers import channel_id, deposit_signer, transfer_signer, voucher_signer
from meshpeer.protocol.leases import ChannelConfig, Deposit, Transfer
from meshpeer.protocol.signed import Token
from meshpeer.simulations.fakes.clock import SimClock

GAS_PRICE_WEI = 10**7
TRANSACTION_GAS = 100_000

Effect = Callable[[], str]  # what a call that passed its checks goes on to do


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Rejected(f"The contract refuses: {reason}.")


@dataclass
class Sent:
    sender: str
    call: Callable[[], Effect]
    due_at: float
    done: bool = False
    mined: str | None = None


class Snapshot(NamedTuple):
    forks: int
    mined: int
    state: dict[str, object]


_STATE = "balances", "wei", "channels", "unsettled", "opened", "_withdrawing", "_used"


class SimContracts:
    """The state and functions of the contracts.

    Each function makes its checks and returns its effect, so that it can be tried before it is mined.
    """

    def __init__(self, token: Token, block_s: float = 2.0) -> None:
        self.token = token
        self.block_s = block_s
        self.clock = SimClock("chain")
        self.reachable = True
        self.paused = False
        self.blacklisted: set[str] = set()
        self.balances: Counter[str] = Counter()
        self.wei: dict[str, int] = {}  # a key that is not listed has plenty of gas
        self.channels: dict[bytes, OnChain] = {}
        self.unsettled: Counter[str] = Counter()
        self.transactions: list[str] = []
        self.waiting: deque[Sent] = deque()
        self.once: dict[object, Sent] = {}
        self.opened: dict[ChannelConfig, int] = {}
        self._mined: list[Sent] = []
        self._stalled_until = 0.0
        self._forks = 0
        self._withdrawing: dict[bytes, int] = {}
        self._used: set[tuple[str, bytes]] = set()

    @property
    def supply(self) -> int:
        escrow = sum(channel.balance - channel.claimed for channel in self.channels.values())
        return self.balances.total() + self.unsettled.total() + escrow

    @property
    def time_s(self) -> int:
        return self.clock.now_ms() // 1000

    @property
    def _next_block_at(self) -> float:
        return max(trio.current_time(), self._stalled_until) + self.block_s

    def send(self, sender: str, call: Callable[[], Effect]) -> Sent:
        sent = Sent(sender, call, self._next_block_at)
        self.waiting.append(sent)
        return sent

    def stall(self, for_s: float) -> float:
        """Stop mining for a while, and return the time at which it resumes."""
        self.mine()
        self._stalled_until = max(self._stalled_until, trio.current_time() + for_s)
        for sent in self.waiting:
            sent.due_at = self._next_block_at
        return self._stalled_until

    def snapshot(self) -> Snapshot:
        self.mine()
        return Snapshot(self._forks, len(self._mined), {name: copy(getattr(self, name)) for name in _STATE})

    def roll_back(self, to: Snapshot) -> None:
        """Reorganise the chain back to a snapshot, and mine the undone transactions again.

        This goes deeper than the confirmations, so nodes have already acted on what is undone.
        """
        if to.forks == self._forks:
            self._forks += 1
            vars(self).update(to.state)
            self.waiting.extendleft(reversed(self._mined[to.mined :]))
            del self._mined[to.mined :]
            for sent in self.waiting:
                sent.done = False
                sent.mined = None
                sent.due_at = self._next_block_at

    def mine(self) -> None:
        while self.waiting and self.waiting[0].due_at <= trio.current_time():
            sent = self.waiting.popleft()
            self._mined.append(sent)
            sent.done = True
            if sent.sender in self.wei:
                self.wei[sent.sender] -= TRANSACTION_GAS * GAS_PRICE_WEI
            try:
                effect = sent.call()
                self.transactions.append(effect())
                sent.mined = f"0x{len(self.transactions):064x}"
            except Rejected:
                self.transactions.append("reverted")

    def _find(self, config: ChannelConfig) -> tuple[bytes, OnChain]:
        channel = channel_id(self.token.chain_id, config)
        return channel, self.channels.get(channel, OnChain())

    def _authorize(self, payer: str, signer: str | None, nonce: bytes, signed: Deposit | Transfer) -> None:
        _require(signed.valid_after_s < self.time_s, "FiatTokenV2: authorization is not yet valid")
        _require(self.time_s < signed.valid_before_s, "FiatTokenV2: authorization is expired")
        _require((payer, nonce) not in self._used, "FiatTokenV2: authorization is used or canceled")
        _require(signer == payer, "FiatTokenV2: invalid signature")
        self._require_movable(payer)
        _require(signed.amount <= self.balances[payer], "ERC20: transfer amount exceeds balance")

    def _require_movable(self, address: str) -> None:
        _require(not self.paused, "Pausable: paused")
        _require(address not in self.blacklisted, "Blacklistable: account is blacklisted")

    def deposit(self, config: ChannelConfig, deposit: Deposit) -> Effect:
        channel, state = self._find(config)
        _require(deposit.amount, "zero deposit")
        self._authorize(
            config.payer, deposit_signer(self.token, config, deposit), channel + deposit.salt, deposit
        )

        def effect() -> str:
            self._used.add((config.payer, channel + deposit.salt))
            self.balances[config.payer] -= deposit.amount
            self.channels[channel] = state._replace(balance=state.balance + deposit.amount)
            self.opened.setdefault(config, self.time_s)
            return f"deposit {deposit.amount}"

        return effect

    def transfer(self, transfer: Transfer) -> Effect:
        self._authorize(transfer.payer, transfer_signer(self.token, transfer), transfer.nonce, transfer)

        def effect() -> str:
            self._used.add((transfer.payer, transfer.nonce))
            self.balances[transfer.payer] -= transfer.amount
            self.balances[transfer.receiver] += transfer.amount
            return f"transfer {transfer.amount}"

        return effect

    def is_used(self, transfer: Transfer) -> bool:
        return (transfer.payer, transfer.nonce) in self._used

    def claim(self, sender: str, rows: Sequence[Claim]) -> Effect:
        _require(rows, "empty batch")
        totals: dict[ChannelConfig, int] = {}
        for config, voucher, total in rows:
            channel, state = self._find(config)
            _require(sender in (config.receiver, config.receiver_authorizer), "not authorized to claim")
            if total > totals.get(config, state.claimed):
                _require(total <= voucher.amount, "claim exceeds ceiling")
                _require(total <= state.balance, "claim exceeds balance")
                signer = voucher_signer(self.token.chain_id, voucher.model_copy(update={"channel": channel}))
                _require(signer == config.payer_authorizer, "invalid signature")
                totals[config] = total

        def effect() -> str:
            for config, total in totals.items():
                channel, state = self._find(config)
                self.unsettled[config.receiver] += total - state.claimed
                self.channels[channel] = state._replace(claimed=total)
            return f"claim {len(rows)}"

        return effect

    def settle(self, receiver: str) -> Effect:
        self._require_movable(receiver)

        def effect() -> str:
            self.balances[receiver] += self.unsettled.pop(receiver, 0)
            return "settle"

        return effect

    def _give_back(self, config: ChannelConfig, wanted: int, **changes: int) -> int:
        channel, state = self._find(config)
        amount = min(wanted, state.balance - state.claimed)
        self.channels[channel] = state._replace(balance=state.balance - amount, **changes)
        self.balances[config.payer] += amount
        return amount

    def refund(self, sender: str, config: ChannelConfig, wanted: int) -> Effect:
        channel, state = self._find(config)
        _require(sender in (config.receiver, config.receiver_authorizer), "not authorized to refund")
        _require(wanted, "zero refund")

        def effect() -> str:
            amount = self._give_back(config, wanted, refunds=state.refunds + 1)
            if state.withdrawal_s and amount:  # a refund counts toward a pending withdrawal
                self._withdrawing[channel] -= amount
                if self._withdrawing[channel] <= 0:
                    self.channels[channel] = self.channels[channel]._replace(withdrawal_s=0)
            return f"refund {amount}"

        return effect

    def begin_withdrawal(self, sender: str, config: ChannelConfig, amount: int) -> Effect:
        channel, state = self._find(config)
        _require(sender in (config.payer, config.payer_authorizer), "invalid channel")
        _require(amount, "nothing to withdraw")
        _require(not state.withdrawal_s, "withdrawal already pending")
        _require(amount <= state.balance - state.claimed, "withdraw amount exceeds available")

        def effect() -> str:
            self._withdrawing[channel] = amount
            self.channels[channel] = state._replace(withdrawal_s=self.time_s)
            return f"begin withdrawal {amount}"

        return effect

    def finish_withdrawal(self, sender: str, config: ChannelConfig) -> Effect:
        channel, state = self._find(config)
        _require(sender in (config.payer, config.payer_authorizer), "not authorized to finalize withdraw")
        _require(state.withdrawal_s, "withdrawal not pending")
        _require(self.time_s >= state.withdrawal_s + config.withdraw_delay, "withdraw delay not elapsed")

        def effect() -> str:
            amount = self._give_back(config, self._withdrawing[channel], withdrawal_s=0)
            return f"finish withdrawal {amount}"

        return effect
