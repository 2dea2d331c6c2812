"""The provider's money: deposits, vouchers, claims and refunds."""

import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import trio

from meshpeer.ledger.accounts import Account, credit, follows, observe
from meshpeer.ledger.chain import Chain
from meshpeer.ledger.receipts import Deal
from meshpeer.ledger.store import Ledger
from meshpeer.ledger.vouchers import deposit_signer
from meshpeer.peer.provider.policy import Policy
from meshpeer.protocol.deals import Voucher
from meshpeer.protocol.errors import ChainError, PeerFault, Refused
from meshpeer.protocol.messages import Fund
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.records import Terms
from meshpeer.protocol.signed import Token

log = logging.getLogger(__name__)

WATCH_S = 60  # well inside the shortest withdrawal delay of 900 s
CLAIM_ROWS = 100
CONFIRM_TRIES, CONFIRM_EVERY_S = 100, 3


class Till:
    def __init__(self, ledger: Ledger, chain: Chain, token: Token, authorizer: str, policy: Policy) -> None:
        assert policy.payout, "the settings require one wherever there is a chain"
        self.terms = Terms(
            receiver=policy.payout,
            authorizer=authorizer,
            withdraw_delay_s=policy.withdraw_delay_s,
            least_deposit=policy.least_deposit,
            credit_ms=policy.credit_ms,
        )
        self._ledger = ledger
        self._chain = chain
        self._token = token
        self._claim_above = policy.claim_above
        self._reading: defaultdict[bytes, trio.Lock] = defaultdict(trio.Lock)
        self._claiming = trio.Lock()

    def check_channel(self, deal: Deal) -> None:
        assert deal.award.channel
        if not follows(deal.award.channel, self._token, self.terms):
            raise Refused("the channel is not on this host's terms")
        account = self._account(deal)
        if account.peer != deal.buyer:
            raise Refused("the channel is another buyer's")
        if account.state != "open":
            raise Refused("the channel is closing")

    def _account(self, deal: Deal) -> Account:
        assert deal.channel
        assert deal.award.channel
        return self._ledger.accounts.get(deal.channel) or Account(
            deal.channel, deal.buyer, deal.award.channel
        )

    async def _refresh(self, account: Account) -> Account:
        async with self._reading[account.id]:  # or an older reading could overwrite a newer one
            seen = await self._chain.channel(account.id)
        known = self._ledger.accounts.get(account.id)
        account = observe(known or account, seen)
        return self._ledger.save_account(account) if known or account.balance else account

    async def deposit(self, deal: Deal, request: Fund) -> None:
        """The buyer signs; we submit, and pay the gas."""
        account = await self._refresh(self._account(deal))
        if account.balance >= request.balance_after:
            return
        self.check_channel(deal)
        if request.deposit.amount < self.terms.least_deposit:
            raise Refused(f"the least deposit is {format_usdc(self.terms.least_deposit)} USDC")
        if deposit_signer(self._token, account.config, request.deposit) != account.config.payer:
            raise PeerFault("the deposit is not signed by the payer")
        self._ledger.save_account(account)
        await self._ledger.flush()  # a channel that we forgot could never be refunded
        await self._chain.deposit(account.config, request.deposit)
        await self._refresh(account)

    async def require(self, deal: Deal, amount: int) -> None:
        """Lend only against money that is confirmed in the channel."""
        account = self._account(deal)
        if account.free < amount or account.id not in self._ledger.accounts:
            account = await self._refresh(account)
        self.check_channel(deal)
        if account.free < amount or not account.balance:
            raise Refused("the channel holds too little")

    async def confirm(self, deal: Deal, voucher: Voucher) -> None:
        """A top-up may have landed since we last looked. In an outage the job waits, frozen."""
        if voucher.amount <= (account := self._account(deal)).balance:
            return
        for _ in range(CONFIRM_TRIES):
            with suppress(ChainError):
                await self._refresh(account)
                return
            await trio.sleep(CONFIRM_EVERY_S)
        await self._refresh(account)

    def take(self, channel: bytes, voucher: Voucher, due: int) -> None:
        account = self._ledger.accounts[channel]
        if account.state != "open" and voucher.amount > account.signed:
            raise Refused("the channel is closing")
        self._ledger.save_account(credit(account, self._token.chain_id, voucher, due))

    async def close(self, buyer: str, channel: bytes, voucher: Voucher | None) -> None:
        account = self._ledger.accounts.get(channel)
        if account is None or account.peer != buyer:
            raise Refused("this host knows no such channel")
        if voucher and voucher.amount > account.signed:
            account = credit(account, self._token.chain_id, voucher, 0)
        self._ledger.save_account(replace(account, state="closing"))
        await self._ledger.flush()
        await self.claim()  # first, because a refund ignores unclaimed vouchers
        async with self._claiming:
            account = await self._refresh(account)
            if account.free:
                await self._chain.refund(account.config, account.free)
            self._ledger.save_account(replace(await self._refresh(account), state="closed"))
        await self._ledger.flush()

    async def claim(self) -> int:
        """Cash every voucher, and pay it out. Returns the amount claimed."""
        async with self._claiming:
            fresh = [await self._refresh(a) for a in list(self._ledger.accounts.values()) if a.unclaimed]
            # One row that the channel cannot cover would revert the whole batch.
            due = [account for account in fresh if account.unclaimed and account.signed <= account.balance]
            for at in range(0, len(due), CLAIM_ROWS):
                await self._chain.claim(
                    [(a.config, a.voucher) for a in due[at : at + CLAIM_ROWS] if a.voucher]
                )
            for account in due:
                await self._refresh(account)
            for receiver in sorted({account.config.receiver for account in self._ledger.accounts.values()}):
                if await self._chain.unsettled(receiver):
                    await self._chain.settle(receiver)
            await self._ledger.flush()
            return sum(account.unclaimed for account in due)

    async def watch(self) -> None:
        """Claim when enough has gathered, and at once when a buyer starts to withdraw."""
        while True:
            try:
                holding = [a for a in self._ledger.accounts.values() if a.balance > a.claimed]
                accounts = [await self._refresh(account) for account in holding]
                leaving = any(account.unclaimed and account.state != "open" for account in accounts)
                if leaving or sum(account.unclaimed for account in accounts) >= self._claim_above:
                    log.info("claimed %s USDC", format_usdc(await self.claim()))
            except ChainError as error:
                log.warning("cannot watch the channels: %s", error)
            await self._ledger.flush()
            await trio.sleep(WATCH_S)
