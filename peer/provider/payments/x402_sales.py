"""Jobs sold outright, for a fixed time, to x402 clients that have no node.

Each is an ordinary lease, whose award the host signs with the payer's proxy identity. The order is: check
the payment, reserve the GPUs, pull the image, take the money, start. So an early failure costs nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.ledger.accounts import Account, check_voucher, follows
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.ledger.sales import Sales, Sold
from meshpeer.ledger.vouchers import channel_id, deposit_signer, transfer_signer
from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.interfaces.runtime import Task
from meshpeer.peer.provider.lease import ProviderLease
from meshpeer.peer.provider.payments.channels import ProviderChannels
from meshpeer.peer.provider.provider import Provider
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import ChainError, InputError, MeshError, PeerFault
from meshpeer.protocol.leases import Award, Bid, ChannelConfig, Deposit, Sale, Transfer, Voucher, lease_id
from meshpeer.protocol.money import rent
from meshpeer.protocol.records import Need, Offer
from meshpeer.protocol.signed import Signed, seal

BATCH, EXACT = "invalid_batch_settlement_evm_", "invalid_exact_evm_"  # x402's error codes start so
RESOLVE_EVERY_S = 60
VALID_FOR_S = 30  # an authorization that lapses while its transaction waits would waste the gas


class Order(NamedTuple):
    command: list[str]
    env: dict[str, str]
    image: str | None
    login: str | None
    need: Need
    ms: int
    digest: bytes  # of the request
    retry_key: bytes | None


class ByChannel(NamedTuple):
    config: ChannelConfig
    voucher: Voucher
    deposit: Deposit | None


class Unavailable(MeshError):
    """Try again later. Nothing was charged."""


class Declined(MeshError):
    """The payment is not acceptable. `account` lets a client that is out of step catch up."""

    def __init__(self, code: str, account: Account | None = None) -> None:
        super().__init__(code)
        self.account = account


def price_of(offer: Offer, ms: int) -> int:
    return max(rent(offer.rate, ms), 1)


class X402Sales:
    def __init__(self, provider: Provider, channels: ProviderChannels) -> None:
        self.provider = provider
        self.channels = channels
        self._inventory = provider.inventory
        self._runtime = provider.backends.default.runtime
        self._system = provider.system
        self._ledger = provider.ledger
        self.sales = Sales(self._system.db)
        self._in_progress: set[bytes] = set()
        self._freed = Notifier()

    def quote(self, need: Need) -> Offer:
        inventory = self._inventory
        if need.container and not self._runtime.kind.needs_image:
            raise InputError("This host runs no images.")
        fitting = [offer for offer in inventory.fitting(need) if offer.price and not offer.gpu.is_volunteered]
        if not fitting:
            raise InputError("This host sells no such GPUs. GET /v1/offers lists what it has.")
        return min(fitting, key=lambda offer: (not inventory.free_for(offer), offer.price))

    def require_room(self, offer: Offer) -> None:
        if self._inventory.draining or not self._inventory.free_for(offer):
            raise Unavailable("Those GPUs are not free now.")

    @contextmanager
    def _exclusive(self, key: bytes, code: str) -> Iterator[None]:
        if key in self._in_progress:
            raise Declined(code)
        self._in_progress.add(key)
        try:
            yield
        finally:
            self._in_progress.remove(key)
            self._freed.notify_all()

    async def sell(self, order: Order, payment: ByChannel | Transfer) -> Sold:
        """Sell one job for a payment. Only a retry of the same request, with its key, gets that job again."""
        if isinstance(payment, Transfer):
            if transfer_signer(self.channels.token, payment) != payment.payer:
                raise Declined(EXACT + "payload_signature")
            key = name = digest(payment.payer.encode() + payment.nonce)
            used = EXACT + "nonce_already_used"
        else:
            key = self._check_signed(payment).id
            used = BATCH + "channel_busy"
            name = digest(key + payment.voucher.amount.to_bytes(16))
        if order.retry_key:  # a retry that came early would take a 402 to mean that it must pay again
            await self._freed.until(lambda: key not in self._in_progress)
        with self._exclusive(key, used):
            sold = self._resolve(self.sales.of_payment(name))
            if sold and sold.paid and (sold.order, sold.retry_key) == (order.digest, order.retry_key):
                if not self.ran(sold):  # the money was taken, and then the start failed
                    return await self._serve(order, self._ledger.terms(sold.lease).bid.offer, sold, None)
                if order.retry_key:
                    return sold
            if sold and isinstance(payment, Transfer) and (sold.paid or sold.transfer != payment):
                raise Declined(used)
            offer = self.quote(order.need)
            return await self._sell_new(order, offer, name, payment)

    async def _sell_new(self, order: Order, offer: Offer, name: bytes, payment: ByChannel | Transfer) -> Sold:
        amount = price_of(offer, order.ms)
        token = digest(b"job\0" + self._system.identity.seed + name)[:16].hex()
        terms = amount, order.digest, order.retry_key
        if isinstance(payment, Transfer):
            await self._check_transfer(payment, amount)
            sold = Sold(name, token, "", payment.payer, *terms, transfer=payment)
        else:
            await self._check_voucher(payment, amount)
            sold = Sold(name, token, "", payment.config.payer, *terms, voucher=payment.voucher)
        return await self._serve(order, offer, sold, payment)

    def ran(self, sold: Sold) -> bool:
        return sold.lease in self.provider.leases or self._ledger.last_receipt(sold.lease) is not None

    def _check_signed(self, payment: ByChannel) -> Account:
        channels, config = self.channels, payment.config
        channel = channel_id(channels.token.chain_id, config)
        if not follows(config, channels.token, channels.terms):
            raise Declined(BATCH + "channel_id_mismatch")
        try:
            check_voucher(channels.token.chain_id, channel, config, payment.voucher)
        except PeerFault:
            raise Declined(BATCH + "voucher_signature") from None
        if payment.deposit and deposit_signer(channels.token, config, payment.deposit) != config.payer:
            raise Declined(BATCH + "receive_authorization_signature")
        buyer = self._system.identity.proxy_identity(config.payer).id
        now_ms = self._system.clock.now_ms()
        account = self._ledger.accounts.get(channel) or Account(
            channel, buyer, config, "http", used_ms=now_ms
        )
        if account.kind != "http":
            raise Declined(BATCH + "channel_id_mismatch")
        # The contract lets anyone open a channel in another's name, so the payer must have signed something.
        if not (config.payer_authorizer == config.payer or payment.deposit or channels.knows(account)):
            raise Declined(BATCH + "channel_not_found")
        return account

    async def _check_total(self, payment: ByChannel, amount: int) -> Account:
        account = self._check_signed(payment)
        if payment.deposit or payment.voucher.amount > account.balance or not self.channels.knows(account):
            self.channels.limit_chain_reads(account.peer)
            account = await self.channels.chain_watcher.channel_sync.refresh(account)
        if payment.voucher.amount != account.due + amount:
            raise Declined(BATCH + "cumulative_amount_mismatch", account)
        return account

    async def _check_voucher(self, payment: ByChannel, amount: int) -> None:
        account = await self._check_total(payment, amount)
        deposit = payment.deposit
        if account.state != "open" or account.withdrawal_s:
            raise Declined(BATCH + "channel_busy")
        if payment.voucher.amount > account.balance + (deposit.amount if deposit else 0):
            # After an idle channel's refund, this is the code that makes a client look at the chain again.
            raise Declined(BATCH + "cumulative_amount_mismatch", account)
        if deposit and payment.voucher.amount > account.balance:
            await self._check_authorized(BATCH, payment.config.payer, deposit)

    async def _check_transfer(self, transfer: Transfer, amount: int) -> None:
        if transfer.receiver != self.channels.terms.receiver:
            raise Declined(EXACT + "payload_recipient_mismatch")
        if transfer.amount != amount:
            raise Declined(EXACT + "payload_authorization_value_mismatch")
        self.channels.limit_chain_reads(self._system.identity.proxy_identity(transfer.payer).id)
        await self.channels.chain_watcher.channel_sync.refresh_all([])
        await self._check_authorized(EXACT, transfer.payer, transfer)

    async def _check_authorized(self, scheme: str, payer: str, authorization: Deposit | Transfer) -> None:
        if authorization.valid_before_s < self.channels.chain_watcher.channel_sync.time_s + VALID_FOR_S:
            raise Declined(scheme + "payload_authorization_valid_before")
        if await self.channels.chain.balance(payer) < authorization.amount:
            raise Declined(scheme + "insufficient_balance")

    def _terms(
        self, order: Order, offer: Offer, sold: Sold, payment: ByChannel | Transfer | None
    ) -> LeaseTerms:
        system = self._system
        runtime = self._runtime
        now_ms = self._system.clock.now_ms()
        buyer = system.identity.proxy_identity(sold.payer)
        bid = Bid(
            buyer=buyer.id,
            nonce=system.clock.random(16),
            offer=offer,
            terms=self.channels.terms,
            issued_ms=now_ms,
            expires_ms=now_ms,
            runtime=runtime.name,
            internet=runtime.internet,
        )
        signed = seal(system.mesh, system.identity, bid)
        award = Award(
            bid=signed,
            job=f"x402-{lease_id(signed)[:12]}",
            attempt=0,
            max_cost=sold.amount,
            timeout_ms=order.ms,
            channel=payment.config if isinstance(payment, ByChannel) else None,
            prepay=sold.amount,
            outright=sold.payer,
        )
        return LeaseTerms.of(system.mesh, seal(system.mesh, buyer, award))

    async def _serve(
        self, order: Order, offer: Offer, sold: Sold, payment: ByChannel | Transfer | None
    ) -> Sold:
        terms = self._terms(order, offer, sold, payment)
        sold = replace(sold, lease=terms.lease)
        self.provider.bidding.admit(terms.buyer, offer.price)
        self.provider.bidding.check_fixed_time(offer.count, order.ms)

        async def stage(lease: ProviderLease, gpus: list[Gpu]) -> Task:
            nonlocal sold
            image = None
            lease.workspace.image_name = order.image
            if self._runtime.kind.needs_image:
                with trio.move_on_after(limits.PULL_S) as pulling:
                    image = await self._runtime.pull(order.image, order.login, lambda *_: None, terms.lease)
                if pulling.cancelled_caught:
                    raise Unavailable(f"The pull took over {limits.PULL_S // 60} minutes.")
            await self.provider.driver.require_healthy(gpus)
            sold = await self._take(terms, sold, payment)
            env = order.env | {"MESH_JOB": terms.award.job}
            return Task(terms.lease, order.command, env, gpus, lease.workspace.folder, image)

        try:
            if await self.provider.driver.start(terms, stage) is None:
                raise Unavailable("Those GPUs are not free now.")
        except MeshError:
            if not (sold.paid and payment):  # a client that is not told that it paid would pay again
                raise
        return sold

    async def _take(self, terms: LeaseTerms, sold: Sold, payment: ByChannel | Transfer | None) -> Sold:
        channels = self.channels
        if isinstance(payment, Transfer):
            async with channels.sponsoring(terms.buyer, sold.payer, earning=sold.amount):
                self.sales.save(sold)  # with the transaction, so that a crash cannot hide what it paid for
                sold = replace(sold, transaction=await channels.chain.transfer(payment))
            channels.limit_chain_reads(terms.buyer, -1)
        elif payment:
            if payment.deposit:
                sold = replace(sold, transaction=await channels.deposit(terms, payment.deposit))
            await channels.require(terms, sold.amount)
            channels.take(terms, payment.voucher, payment.voucher.amount)
        return self._record(terms, sold) if payment else self.sales.save(sold)

    def _record(self, terms: LeaseTerms, sold: Sold) -> Sold:
        self._ledger.books.enter(terms, terms.customer, self._system.clock.now_ms(), amount=sold.amount)
        return self.sales.save(replace(sold, paid=True))

    def _resolve(self, sold: Sold | None) -> Sold | None:
        """Mark a sale as paid if its transfer was mined after its request failed, or after a restart."""
        if not sold or sold.paid or not sold.transfer:
            return sold
        if mined := self.channels.chain.transferred(sold.transfer):
            return self._record(self._ledger.terms(sold.lease), replace(sold, transaction=mined))
        return sold

    async def run(self) -> None:
        while True:
            with suppress(ChainError):
                unpaid = [sold for sold in self.sales.unpaid() if sold.payment not in self._in_progress]
                if unpaid:
                    await self.channels.chain.catch_up()
                    for stale in (sold for sold in unpaid if sold.payment not in self._in_progress):
                        sold = self._resolve(self.sales.of_payment(stale.payment))
                        if sold and not sold.paid:
                            self.sales.drop(sold)
                    await self._ledger.flush()
            await trio.sleep(RESOLVE_EVERY_S)

    async def refund(self, payment: ByChannel, wanted: int | None) -> tuple[int, str, Account]:
        with self._exclusive(self._check_signed(payment).id, BATCH + "channel_busy"):
            account = await self._check_total(payment, 0)
            if not account.free:
                raise Declined(BATCH + "refund_no_balance")
            if wanted == 0:
                raise Declined(BATCH + "refund_amount_invalid")
            async with self.channels.sponsoring(account.peer, account.config.payer):
                self.channels.count_sponsored_deposit(account)
                amount, transaction = await self.channels.settlement.give_back(account.id, wanted)
            return amount, transaction, self._ledger.accounts[account.id]

    def receipt(self, sold: Sold) -> Signed:
        terms = self._ledger.terms(sold.lease)
        last = self._ledger.last_receipt(sold.lease)
        assert terms.bid.terms
        sale = Sale(
            lease=sold.lease,
            order=sold.order,
            offer=terms.bid.offer,
            bought_ms=terms.award.timeout_ms,
            payer=sold.payer,
            receiver=terms.bid.terms.receiver,
            amount=sold.amount,
            voucher=sold.voucher,
            transaction=sold.transaction,
            billed_ms=last.billed_ms if last else 0,
            ending=last.ending if last else None,
        )
        return seal(self._system.mesh, self._system.identity, sale)
