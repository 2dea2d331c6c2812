"""Turning vouchers into money, and giving back what is left: claims, payouts and refunds."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import trio

from meshpeer.ledger.accounts import Account, State
from meshpeer.ledger.chain import CLAIM_ROWS, Chain, Claim, Rejected
from meshpeer.ledger.store import Ledger
from meshpeer.peer.concurrency import together
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.interfaces.clock import Clock
from meshpeer.peer.provider.payments.chain_watcher import ChainWatcher
from meshpeer.protocol import limits
from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.money import format_usdc

log = logging.getLogger(__name__)

AWAITING_PAYOUT = "awaiting_payout"  # the ledger's mark for what was claimed, and could not be paid out
AFTER_FAILURE_S = 60
SLOWEST_RETRY_S = 1800


class Settlement:
    def __init__(
        self, ledger: Ledger, chain: Chain, chain_watcher: ChainWatcher, clock: Clock, policy: Policy
    ) -> None:
        self._ledger = ledger
        self._chain = chain
        self._chain_watcher = chain_watcher
        self._channel_sync = chain_watcher.channel_sync
        self._clock = clock
        self._policy = policy
        self._lock = trio.StrictFIFOLock()
        self._payout_due = True  # a restart may have come between a claim and its payout

    def _accounts_where(self, test: Callable[[Account], object]) -> list[Account]:
        return [account for account in self._ledger.accounts.values() if test(account)]

    async def claim(self) -> int:
        """Cash every voucher, and pay it out. Returns the amount claimed."""
        async with self._lock:
            claimed = await self._claim(self._accounts_where(lambda account: account.unclaimed))
            await self._pay_out()
        return claimed

    async def close_channels(self) -> None:
        """Claim and refund every channel that is closing. One that fails holds up no other."""
        async with self._lock:
            if closing := self._accounts_where(lambda account: account.state == "closing"):
                await self._claim(closing)
                await together([self._pay_out, *(partial(self._refund, a.id, None) for a in closing)])

    async def close_all(self) -> None:
        """Claim and refund every channel that holds money, and pay all of it out."""
        for account in await self._channel_sync.refresh_all(self._chain_watcher.holding):
            self._ledger.save_account(replace(account, state="closing"))
        await self.close_channels()
        await self.claim()

    async def give_back(self, channel: bytes, amount: int | None) -> tuple[int, str]:
        """Refund a part or all of what is free in a channel. Returns the amount and the transaction."""
        async with self._lock:
            account = self._ledger.save_account(replace(self._ledger.accounts[channel], state="closing"))
            await self._claim([account])
            return await self._refund(channel, amount)

    async def _claim(self, accounts: Sequence[Account]) -> int:
        await self._ledger.flush()
        await self._chain.catch_up()  # so that nothing from before a restart is sent again
        due = [account for account in await self._channel_sync.refresh_all(accounts) if account.unclaimed]
        if not due:
            return 0
        self._payout_due = True
        rows = [Claim(a.config, a.voucher, a.claimed + a.unclaimed) for a in due if a.voucher]
        await together(
            [partial(self._send, rows[at : at + CLAIM_ROWS]) for at in range(0, len(rows), CLAIM_ROWS)]
        )
        after = await self._channel_sync.refresh_all(due)
        await self._ledger.flush()
        claimed = sum(account.claimed for account in after) - sum(account.claimed for account in due)
        log.info("claimed %s USDC", format_usdc(claimed))
        return claimed

    async def _send(self, rows: Sequence[Claim]) -> None:
        """Claim a batch. One bad row reverts it, so a batch that would fail is halved, which costs no gas."""
        try:
            await self._chain.claim(rows)
        except Rejected as error:
            if len(rows) == 1:
                log.warning("cannot claim from channel 0x%s. %s", rows[0].voucher.channel.hex(), error)
            else:
                half = len(rows) // 2
                await together([partial(self._send, rows[:half]), partial(self._send, rows[half:])])

    async def _pay_out(self) -> None:
        receivers = sorted({account.config.receiver for account in self._accounts_where(lambda a: a.claimed)})
        unsettled = {receiver: await self._chain.unsettled(receiver) for receiver in receivers}
        try:
            for receiver in receivers:
                if unsettled[receiver]:
                    await self._chain.settle(receiver)
                    unsettled[receiver] = 0
        except Rejected as refusal:
            block = await self._chain.token_block(receiver)
            raise Rejected(
                f"What was claimed cannot be paid out. {f'{block}.' if block else refusal}"
            ) from None
        finally:
            self._ledger.mark(AWAITING_PAYOUT, min(sum(unsettled.values()), limits.AMOUNT))
        await self._ledger.flush()
        self._payout_due = False

    async def _refund(self, channel: bytes, wanted: int | None) -> tuple[int, str]:
        account = self._ledger.accounts[channel]
        transaction = ""
        if account.unclaimed:  # a refund ignores vouchers
            raise ChainError(f"Channel 0x{channel.hex()} cannot be refunded until it is claimed.")
        amount = min(account.free, wanted or account.free)
        if amount:
            await self._chain_watcher.spare_gas()
            transaction = await self._chain.refund(account.config, amount)
            account = await self._channel_sync.refresh(account)
        self._ledger.save_account(replace(account, state=_state_after_refund(account)))
        self._ledger.books.square(account, self._clock.now_ms())
        await self._ledger.flush()
        return amount, transaction

    def _is_over(self, account: Account) -> bool:
        """Whether to close the channel unasked.

        Anyone can put more into a channel, so each sponsored deposit covers only one refund.
        """
        idle = self._clock.now_ms() - account.used_ms >= self._policy.idle_refund_ms
        withdrawing = account.state == "withdrawing" and account.kind != "http"
        return account.state != "closing" and account.sponsored > account.refunds and (idle or withdrawing)

    async def run(self, in_use: Callable[[], set[bytes | None]]) -> None:
        """Acts on what the chain watcher sees. Claims come first, so that no other failure delays them."""
        was_short = False
        retry_at = 0.0
        retry_s = AFTER_FAILURE_S
        while True:
            await self._chain_watcher.looked.wait()
            if self._chain_watcher.outage:
                continue
            holding = self._chain_watcher.holding
            busy = in_use()
            short = self._chain_watcher.short_of_gas
            for account in holding:
                if account.id not in busy and account.state != "closed" and self._is_over(account):
                    self._ledger.save_account(replace(account, state="closing"))
            enough = sum(account.unclaimed for account in holding) >= self._policy.claim_above
            everything = enough or (short and not was_short)
            was_short = short
            try:
                urgent = [a for a in holding if a.unclaimed and (everything or a.withdrawal_s)]
                if urgent:
                    async with self._lock:
                        await self._claim(urgent)
                if trio.current_time() >= retry_at:
                    await self.close_channels()
                    if self._payout_due:
                        async with self._lock:
                            await self._pay_out()
                    retry_s = AFTER_FAILURE_S
            except ChainError as error:
                log.warning("cannot settle: %s", error)
                retry_at = trio.current_time() + retry_s
                retry_s = min(2 * retry_s, SLOWEST_RETRY_S)
                await trio.sleep(AFTER_FAILURE_S)


def _state_after_refund(account: Account) -> State:
    if account.kind == "http":  # x402's clients go on using their channel
        return "withdrawing" if account.withdrawal_s else "open"
    # A deposit that is mined again will need its claim and its refund.
    return "closing" if account.reverted else "closed"
