"""A provider's watch on the chain: are buyers withdrawing, and could it still claim?"""

import logging
import math
from collections.abc import Callable

import trio

from meshpeer.ledger.accounts import Account
from meshpeer.ledger.chain import Chain, Gas, LacksGas
from meshpeer.ledger.channel_sync import ChannelSync
from meshpeer.ledger.eip712 import checksummed
from meshpeer.ledger.store import Ledger
from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.interfaces.clock import Clock
from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.money import format_eth
from meshpeer.protocol.text import format_duration

log = logging.getLogger(__name__)

# Each look takes about 16 calls for 100 channels, and RPC services count them.
BUSY_WATCH_S = 60
IDLE_WATCH_S = 600
LOOKS_IN_WITHDRAW_DELAY = 3  # so that two thirds of the delay are left in which to claim
RECENT_S = 10
CHANNELS_A_SECOND = 20
# Gas, rounded up. A sponsored deposit counts all that it can lead to: itself, a claim, a payout and a refund.
PAYOUT_GAS = 100_000
CLAIM_GAS = 30_000
SPONSORED_DEPOSIT_GAS = 400_000
MARGIN = 3  # a transaction must be able to pay for a quarter more gas, at twice the price
WARN_AT_DEPOSITS = 20


class ChainWatcher:
    def __init__(
        self, ledger: Ledger, chain: Chain, clock: Clock, withdraw_delay_s: int, payout: str
    ) -> None:
        self.channel_sync = ChannelSync(ledger, chain)
        self.gas: Gas | None = None
        self.outage: str | None = None
        self.token_block: str | None = None
        self.looked = Notifier()
        self._payout = payout
        self._withdraw_delay_s = withdraw_delay_s
        self._looked_at = -math.inf
        self._is_asked = False
        self._woken = Notifier()
        self._ledger = ledger
        self._chain = chain
        self._clock = clock
        self._longest_outage_ms = withdraw_delay_s * 1000 // 2
        self._able_to_claim_ms = ledger.marked("able_to_claim_ms") or clock.now_ms()

    @property
    def holding(self) -> list[Account]:
        return [account for account in self._ledger.accounts.values() if account.balance > account.claimed]

    @property
    def _watched(self) -> list[Account]:
        """The channels that hold money, and the empty ones that a reorganisation can still refill."""
        return [a for a in self._ledger.accounts.values() if a.balance > a.claimed or a.final_at_s]

    def _gas_needed(self, deposits: int) -> int:
        return MARGIN * (PAYOUT_GAS + CLAIM_GAS * len(self.holding) + SPONSORED_DEPOSIT_GAS * deposits)

    def _gas_shortage(self, deposits: int) -> str | None:
        if self.gas is None or self.gas.affordable >= self._gas_needed(deposits):
            return None
        wanted_wei = self._gas_needed(2 * WARN_AT_DEPOSITS) * self.gas.price_wei - self.gas.balance_wei
        return (
            f"The hot key has {format_eth(self.gas.balance_wei)} for gas. "
            f"Send about {format_eth(wanted_wei)} to {checksummed(self.gas.address)}."
        )

    @property
    def low_gas(self) -> str | None:
        return self._gas_shortage(WARN_AT_DEPOSITS)

    @property
    def short_of_gas(self) -> bool:
        """Whether the gas that is left must be kept for claiming what is already owed."""
        return self._gas_shortage(1) is not None

    @property
    def unsafe(self) -> bool:
        """Whether we have been unable to claim for half of the withdrawal delay.

        A withdrawal may have begun just after our last chance to claim.
        """
        return (
            bool(self.outage or self._gas_shortage(0))
            and self._clock.now_ms() - self._able_to_claim_ms > self._longest_outage_ms
        )

    @property
    def cannot_be_paid(self) -> str | None:
        """Why the host takes no paid lease, in words for a buyer."""
        if self.token_block:
            return "its payouts are blocked"
        return "it lacks the gas or the chain to claim payments" if self.short_of_gas or self.unsafe else None

    @property
    def warnings(self) -> list[str]:
        left = format_duration(
            max(self._able_to_claim_ms + self._longest_outage_ms - self._clock.now_ms(), 0)
        )
        ending = "Paid leases are stopped." if self.unsafe else f"Running leases go on for {left}."
        warnings = [f"{self.outage} {ending}"] if self.outage else []
        if self.token_block:
            warnings.append(f"Paid leases are refused, and nothing can be paid out. {self.token_block}.")
        if self.low_gas:
            warnings.append(
                f"{'Paid leases are refused' if self.short_of_gas else 'Gas is low'}. {self.low_gas}"
            )
        return warnings

    async def spare_gas(self) -> None:
        """Raise LacksGas unless we can afford to pay gas for a buyer."""
        self.gas = await self._chain.gas()
        if self.short_of_gas:
            raise LacksGas("it is short of gas")

    async def look(self) -> None:
        try:
            self.gas = await self._chain.gas()
            self.token_block = await self._chain.token_block(self._payout)
            if watched := self._watched:
                await self.channel_sync.refresh_all(watched)
            await self._chain.push_pending()
            if self.gas.priced_out:
                raise ChainError("The chain's fees are above max_fee_gwei, so nothing can be claimed.")
            if not self._gas_shortage(0):
                self._able_to_claim_ms = self._clock.now_ms()
                self._ledger.mark("able_to_claim_ms", self._able_to_claim_ms)
            self.outage = None
        except ChainError as error:
            self.outage = str(error)
        self._looked_at = trio.current_time()
        await self._ledger.flush()
        self.looked.notify_all()

    def wake(self) -> None:
        """Say that the host may now be busy, and so must look more often."""
        self._woken.notify_all()

    async def freshen(self, within_s: float) -> None:
        """Look now unless we just have, as when the operator asks for the status."""
        if trio.current_time() - self._looked_at > RECENT_S:
            self._is_asked = True
            self.wake()
            with trio.move_on_after(within_s):
                await self.looked.wait()

    def _interval_s(self, has_leases: bool) -> float:
        is_unsettled = any(account.state == "closing" or account.reverted for account in self._watched)
        if has_leases or is_unsettled or self.outage or self.short_of_gas:
            return max(BUSY_WATCH_S, len(self._watched) / CHANNELS_A_SECOND)
        delays_s = [self._withdraw_delay_s, *(account.config.withdraw_delay for account in self.holding)]
        return min(IDLE_WATCH_S, min(delays_s) / LOOKS_IN_WITHDRAW_DELAY)

    async def _rest(self, has_leases: Callable[[], object]) -> None:
        self._is_asked = False
        due_at = math.inf
        while not self._is_asked and trio.current_time() < due_at:
            due_at = min(due_at, self._looked_at + self._interval_s(bool(has_leases())))
            with trio.move_on_at(due_at):
                await self._woken.wait()

    async def run(self, has_leases: Callable[[], object]) -> None:
        before = None
        while True:
            await self.look()
            status = bool(self.outage), bool(self.low_gas), self.short_of_gas, self.unsafe, self.token_block
            if status != before:
                before = status
                for warning in self.warnings:
                    log.warning("%s", warning)
            await self._rest(has_leases)
