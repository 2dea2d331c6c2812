"""The money that a provider takes in: deposits, on which it pays the gas, and vouchers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import trio

from meshpeer.ledger.accounts import FINALITY_S, Account, check_voucher, credit, follows
from meshpeer.ledger.chain import Chain, ChainDown, LacksGas, Rejected
from meshpeer.ledger.receipts import Deal
from meshpeer.ledger.store import Ledger
from meshpeer.ledger.vouchers import channel_id, deposit_signer
from meshpeer.market.rate_limit import Rate, Rations
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.interfaces.clock import Clock, monotonic_ms
from meshpeer.peer.provider.payments.chain_watcher import Lookout
from meshpeer.peer.provider.payments.settlement import Settlement
from meshpeer.protocol import limits
from meshpeer.protocol.deals import ChannelConfig, Deposit, Voucher
from meshpeer.protocol.errors import ChainError, PeerFault, Refused
from meshpeer.protocol.messages import Close, Fund
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.records import Terms
from meshpeer.protocol.signed import Token

VISITS_OF_PAYER, VISITS_OF_STRANGERS = Rate(10, 3_600_000), Rate(60, 600_000)
VISITS_IN_LEAST_DEPOSIT = 20  # a payer earns one for each such share of it that it has spent here
READINGS_OF_BUYER, READINGS_OF_STRANGERS = Rate(30, 5000), Rate(120, 1000)
# For vouchers above the known balance. An honest buyer sends one only if we missed its top-up.
CONFIRMS_OF_BUYER, CONFIRMS_OF_STRANGERS = Rate(3, 60_000), Rate(20, 10_000)
NOTHING_SENT = Rejected, ChainDown, LacksGas


class ChannelOver(Refused):
    pass


class Till:
    def __init__(
        self, ledger: Ledger, chain: Chain, clock: Clock, token: Token, authorizer: str, policy: Policy
    ) -> None:
        assert policy.payout, "the settings require one wherever there is a chain"
        self.terms = Terms(
            receiver=policy.payout,
            authorizer=authorizer,
            withdraw_delay_s=policy.withdraw_delay_s,
            least_deposit=policy.least_deposit,
            credit_ms=policy.credit_ms,
        )
        self.token = token
        self.chain = chain
        self.lookout = Lookout(ledger, chain, clock, policy.withdraw_delay_s)
        self.settlement = Settlement(ledger, chain, self.lookout, clock, policy)
        self.visit_price = policy.least_deposit // VISITS_IN_LEAST_DEPOSIT
        self._refresh = self.lookout.sightings.refresh
        self._ledger = ledger
        self._clock = clock
        self._listed = policy.allow
        self._readings = Rations(READINGS_OF_BUYER, READINGS_OF_STRANGERS)
        self._failed_sponsorings = Rations(READINGS_OF_BUYER, READINGS_OF_STRANGERS)
        self._confirms = Rations(CONFIRMS_OF_BUYER, CONFIRMS_OF_STRANGERS)
        self._visits = Rations(VISITS_OF_PAYER, VISITS_OF_STRANGERS)

    def account(self, deal: Deal) -> Account:
        assert deal.channel
        assert deal.award.channel
        if known := self._ledger.accounts.get(deal.channel):
            return known
        fresh = Account(deal.channel, deal.buyer, deal.award.channel, used_ms=self._clock.now_ms())
        return replace(
            fresh, kind="http" if deal.award.outright else "prepaid" if deal.award.prepay else "metered"
        )

    def _save(self, account: Account) -> Account:
        return self._ledger.save_account(replace(account, used_ms=self._clock.now_ms()))

    def check_channel(self, deal: Deal) -> None:
        account = self.account(deal)
        if not follows(account.config, self.token, self.terms):
            raise Refused("the channel is not on this host's terms")
        if account.peer != deal.buyer:
            raise Refused("the channel is another buyer's")
        if account.state != "open" or account.withdrawal_s:
            raise ChannelOver("the channel is closing")

    def knows(self, account: Account) -> bool:
        return account.id in self._ledger.accounts

    def _is_known(self, buyer: str) -> bool:
        """Whether the buyer is listed or has paid, so that strangers cannot use up its readings."""
        if buyer in self._listed:
            return True
        return any(a.peer == buyer and a.owed >= self.visit_price for a in self._ledger.accounts.values())

    def ration_reading(self, buyer: str, rations: int = 1) -> None:
        """Before a request makes us read the chain. An RPC service that shut us out would stop our claims."""
        self._spend_reading(self._readings, buyer, rations)

    def _spend_reading(self, limit: Rations, buyer: str, rations: int) -> None:
        if buyer in self._listed:
            return
        known = self._is_known(buyer)
        if rations > 0 and not limit.has(buyer, monotonic_ms(), known=known):
            raise Refused("it has looked at the chain for too many requests lately")
        limit.spend(buyer, monotonic_ms(), known=known, rations=rations)

    @asynccontextmanager
    async def sponsoring(self, buyer: str, signer: str, *, earning: int | None = None) -> AsyncIterator[None]:
        """Around whatever commits us to gas for a buyer. Wallets are free to make, so it is rationed.

        `signer` is an address that the buyer has proved to be its own. With `earning`, it pays outright.
        """
        self._spend_reading(self._failed_sponsorings, buyer, 1)
        await self.lookout.spare_gas()
        theirs = [account for account in self._ledger.accounts.values() if account.config.payer == signer]
        earned = sum(a.owed for a in theirs) >= (1 + sum(a.sponsored for a in theirs)) * self.visit_price
        rationed = buyer not in self._listed and not (earned and earning is None)
        if rationed and not self._visits.take(signer, monotonic_ms(), known=False):
            raise Refused("it has paid too much gas for new buyers lately")
        refund = False
        try:
            yield
            refund = (earning or 0) >= self.visit_price
        except NOTHING_SENT:
            refund = True
            raise
        finally:
            if rationed and refund:
                self._visits.spend(signer, monotonic_ms(), known=False, rations=-1)
        # A try that fails uses no visit, but it reads the chain. So only success gives its reading back.
        self._spend_reading(self._failed_sponsorings, buyer, -1)

    def count_visit(self, account: Account, visits: int = 1) -> Account:
        account = self._ledger.accounts.get(account.id, account)
        return self._save(replace(account, sponsored=account.sponsored + visits))

    async def _adopt(self, account: Account) -> Account:
        """Money that we did not deposit will still need a claim and a refund. Anyone can name any payer."""
        if account.sponsored <= account.refunds:
            async with self.sponsoring(account.peer, account.peer):
                return self.count_visit(account, 1 + account.refunds - account.sponsored)
        return account

    async def fund(self, deal: Deal, request: Fund) -> None:
        self.ration_reading(deal.buyer)
        if (await self._refresh(self.account(deal))).balance >= request.balance_after:
            return
        if request.deposit.amount < self.terms.least_deposit:
            raise Refused(f"the least deposit is {format_usdc(self.terms.least_deposit)} USDC")
        await self.deposit(deal, request.deposit)

    async def deposit(self, deal: Deal, deposit: Deposit) -> str:
        """The buyer signs; we submit, and pay the gas."""
        config = self.account(deal).config
        if deposit_signer(self.token, config, deposit) != config.payer:
            raise PeerFault("the deposit is not signed by the payer")
        async with self.sponsoring(deal.buyer, config.payer):
            self.check_channel(deal)
            account = self.count_visit(self.account(deal))
            # The lookout must find the deposit even if our own reading, below, fails or misses it.
            self._save(replace(account, final_at_s=self.lookout.sightings.time_s + FINALITY_S))
            await self._ledger.flush()  # a channel that we forgot could never be refunded
            try:
                transaction = await self.chain.deposit(config, deposit)
            except NOTHING_SENT:
                self.count_visit(account, -1)
                raise
        await self._refresh(account)
        return transaction

    async def require(self, deal: Deal, amount: int) -> None:
        """Lend only against money that is confirmed in the channel."""
        account = self.account(deal)
        if account.free < amount or not self.knows(account):
            await self.chain.catch_up()
            account = await self._refresh(account)
        if account.free < amount or not account.balance:
            self.check_channel(deal)
            raise Refused("the channel holds too little")
        await self._adopt(account)
        self.check_channel(deal)

    async def confirm(self, deal: Deal, voucher: Voucher) -> None:
        """Look for the top-up behind a voucher that is above the known balance.

        A buyer past its ration is not refused. It waits for the lookout, which reads the channel anyway.
        Meanwhile the job runs on credit.
        """
        if self._covers(deal, voucher):
            return
        account = self.account(deal)
        check_voucher(self.token.chain_id, account.id, account.config, voucher)
        with trio.move_on_after(limits.CHAIN_S):
            while not self._covers(deal, voucher):
                if self._confirms.take(deal.buyer, monotonic_ms(), known=self._is_known(deal.buyer)):
                    with suppress(ChainError):
                        await self._find_top_up(account, voucher)
                        return
                await self.lookout.looked.wait()
            return
        raise Refused("it cannot reach the chain")

    def _covers(self, deal: Deal, voucher: Voucher) -> bool:
        account = self.account(deal)
        return voucher.amount <= max(account.balance, account.signed)

    async def _find_top_up(self, account: Account, voucher: Voucher) -> None:
        account = await self._refresh(account)
        if account.balance < voucher.amount:  # our own transaction may still be waiting
            await self.chain.catch_up()
            await self._refresh(account)

    def take(self, deal: Deal, voucher: Voucher, owed: int) -> None:
        """`owed` is the channel's new total."""
        account = self.account(deal)
        if account.state in ("closing", "closed") and voucher.amount > account.signed:
            raise Refused("the channel is closing")
        self._save(credit(account, self.token.chain_id, voucher, owed))

    def take_prepayment(self, deal: Deal, voucher: Voucher | None) -> None:
        if voucher is None or voucher.amount != deal.award.prepay:
            raise PeerFault("the prepayment is not the one in the award")
        self.take(deal, voucher, 0)

    def charge(self, deal: Deal, metered: int) -> int:
        """Of a prepayment, only what was metered is ever claimed. Returns that."""
        account = self.account(deal)
        if account.state in ("open", "withdrawing"):
            account = self._save(replace(account, owed=max(account.owed, min(metered, account.signed))))
        return account.owed

    def finish_prepaid(self, deal: Deal) -> None:
        """The rest goes back without being asked for, since the buyer may be away."""
        account = self.account(deal)
        if account.sponsored and account.state in ("open", "withdrawing"):
            self._save(replace(account, state="closing"))
            self.lookout.looked.ring()

    async def close(self, buyer: str, request: Close) -> None:
        """Its leases must have ended."""
        account = await self._closable(buyer, request.config, request.voucher)
        if account.state == "closed":
            return
        if request.voucher and request.voucher.amount > account.signed and account.state != "closing":
            account = credit(account, self.token.chain_id, request.voucher, 0)
        self._save(replace(account, state="closing"))
        try:
            await self.settlement.wind_up()
        except ChainError:
            if self._ledger.accounts[account.id].state != "closed":  # it may be another's that failed
                raise

    async def _closable(self, buyer: str, config: ChannelConfig, voucher: Voucher | None) -> Account:
        account = self._ledger.accounts.get(channel := channel_id(self.token.chain_id, config))
        if account is None or account.state == "closing":
            self.ration_reading(buyer)
        if account is None and follows(config, self.token, self.terms) and voucher:  # lost with our disk
            check_voucher(self.token.chain_id, channel, config, voucher)
            account = await self._refresh(Account(channel, buyer, config))
        if account is None or account.peer != buyer or not (account.balance or self.knows(account)):
            raise Refused("this host knows no such channel")
        if account.state != "closed":
            await self._adopt(account)
        return self._ledger.accounts[channel]
