"""The buyer's money: a channel for each provider, topped up ahead of need, and vouchers drawn on it."""

from collections import defaultdict
from dataclasses import dataclass, replace

import trio

from meshpeer.ledger.accounts import Account, follows, observe
from meshpeer.ledger.chain import Chain
from meshpeer.ledger.eip712 import EvmKey, checksummed
from meshpeer.ledger.receipts import Deal, Tally
from meshpeer.ledger.store import Ledger
from meshpeer.ledger.vouchers import channel_id, sign_deposit, sign_voucher
from meshpeer.peer.buyer.auction import Floor
from meshpeer.protocol import limits
from meshpeer.protocol.deals import ChannelConfig, Voucher
from meshpeer.protocol.errors import MeshError, PeerError, PeerFault
from meshpeer.protocol.messages import Close, Done, Fund
from meshpeer.protocol.money import HOUR_MS, format_usdc
from meshpeer.protocol.records import Terms
from meshpeer.protocol.signed import Token

# How long the channel must last, for all of its leases together:
DEPOSIT_FOR_MS = 20 * 60_000
TOP_UP_BELOW_MS = 5 * 60_000
STOP_BELOW_MS = 3 * limits.RECEIPT_EVERY_MS  # so that work already done can always be paid for

AUTHORIZATION_S = 3600


@dataclass(frozen=True)
class Wallet:
    token: Token
    chain: Chain
    key: EvmKey  # holds the tokens, and signs deposits
    authorizer: EvmKey  # signs vouchers


class Funds:
    def __init__(self, floor: Floor, ledger: Ledger, wallet: Wallet) -> None:
        self.wallet = wallet
        self._floor = floor
        self._ledger = ledger
        self._drawing: defaultdict[bytes, dict[str, Tally]] = defaultdict(dict)
        self._locks: defaultdict[bytes, trio.Lock] = defaultdict(trio.Lock)
        self._problems: dict[bytes, str] = {}  # why the last top-up failed

    def channel(self, peer: str, terms: Terms) -> ChannelConfig:
        wallet = self.wallet
        for account in self._ledger.accounts.values():
            if (
                account.peer == peer
                and account.state == "open"
                and follows(account.config, wallet.token, terms)
            ):
                return account.config
        config = ChannelConfig(
            payer=wallet.key.address,
            payer_authorizer=wallet.authorizer.address,
            receiver=terms.receiver,
            receiver_authorizer=terms.authorizer,
            token=wallet.token.address,
            withdraw_delay=terms.withdraw_delay_s,
            salt=self._floor.world.clock.random(32),
        )
        self._ledger.save_account(Account(channel_id(wallet.token.chain_id, config), peer, config))
        return config

    def draw(self, tally: Tally) -> None:
        """Count the lease, as it now stands, against its channel."""
        self._drawing[_channel(tally.deal)][tally.deal.lease] = tally

    def release(self, deal: Deal) -> None:
        self._drawing[_channel(deal)].pop(deal.lease, None)

    def shortfall(self, deal: Deal, ms: int) -> int:
        """What the channel lacks to carry all of its leases for `ms`."""
        channel = _channel(deal)
        needed = sum(tally.reserve(ms) for tally in self._drawing[channel].values() if not tally.ending)
        return needed - self._ledger.accounts[channel].free

    def look_ahead(self, deal: Deal) -> str | None:
        """Top up in the background. Returns why the lease must stop, if it must."""
        channel = _channel(deal)
        if self.shortfall(deal, TOP_UP_BELOW_MS) > 0 and not self._locks[channel].locked():
            self._floor.nursery.start_soon(self._top_up_quietly, deal)
        return self._problems.get(channel) if self.shortfall(deal, STOP_BELOW_MS) > 0 else None

    async def _top_up_quietly(self, deal: Deal) -> None:
        try:
            await self.top_up(deal, TOP_UP_BELOW_MS)
        except MeshError as error:
            self._problems[_channel(deal)] = str(error)

    async def top_up(self, deal: Deal, lasting_ms: int) -> None:
        """Make the channel last that long. Only the chain is believed about a deposit, never the host."""
        channel = _channel(deal)
        async with self._locks[channel]:
            while self.shortfall(deal, lasting_ms) > 0:
                account = await self._refresh(channel)
                if self.shortfall(deal, lasting_ms) <= 0:
                    break
                # An authorization that is still good is sent again, so a host cannot collect several.
                account = account if account.deposit else await self._authorize(deal)
                assert account.deposit
                after = account.balance + account.deposit.amount
                await self._ask(
                    account.peer, Fund(lease=deal.lease, deposit=account.deposit, balance_after=after)
                )
                if (await self._refresh(channel)).deposit:
                    raise PeerFault("the host did not submit the deposit")
            self._problems.pop(channel, None)
        await self._ledger.flush()

    async def _authorize(self, deal: Deal) -> Account:
        wallet, terms = self.wallet, deal.bid.terms
        assert terms
        for other in [a for a in self._ledger.accounts.values() if a.deposit]:
            if not self._locks[other.id].locked():  # it may have landed, or lapsed
                await self.refresh(other.id)
        valid_before_s = await wallet.chain.time_s() + AUTHORIZATION_S
        balance = await wallet.chain.balance(wallet.key.address)
        balance -= sum(other.deposit.amount for other in self._ledger.accounts.values() if other.deposit)
        balance = max(balance, 0)
        least = max(terms.least_deposit, 1)
        if balance < least:
            raise MeshError(
                f"The wallet holds {format_usdc(balance)} USDC unpledged, and this host's least deposit is "
                f"{format_usdc(least)}. Send USDC to {checksummed(wallet.key.address)}, or take idle "
                "deposits back with `meshctl channels close --all`."
            )
        account = self._ledger.accounts[_channel(deal)]
        amount = min(max(self.shortfall(deal, DEPOSIT_FOR_MS), least), balance)
        salt = self._floor.world.clock.random(32)
        deposit = sign_deposit(wallet.token, wallet.key, account.config, amount, valid_before_s, salt)
        account = self._ledger.save_account(replace(account, deposit=deposit))
        await self._ledger.flush()
        return account

    async def voucher(self, deal: Deal, due: int) -> Voucher:
        """Sign for `due` more. The caller stores it with its receipt, with no await between."""
        while due > (account := self._ledger.accounts[_channel(deal)]).free:
            await self.top_up(deal, due * HOUR_MS // deal.rate + 1)  # the one in the background is late
        owed = account.owed + due
        voucher = sign_voucher(self.wallet.token.chain_id, self.wallet.authorizer, account.id, owed)
        self._ledger.save_account(replace(account, owed=owed, voucher=voucher))
        return voucher

    async def refresh(self, channel: bytes) -> Account:
        async with self._locks[channel]:
            account = await self._refresh(channel)
        await self._ledger.flush()
        return account

    async def _refresh(self, channel: bytes) -> Account:
        chain, pending = self.wallet.chain, self._ledger.accounts[channel].deposit
        # The time is read first: an authorization that had lapsed by then cannot land after the reading.
        lapsed = pending is not None and await chain.time_s() >= pending.valid_before_s
        seen = await chain.channel(channel)
        account = observe(self._ledger.accounts[channel], seen)
        return self._ledger.save_account(replace(account, deposit=None) if lapsed else account)

    async def close(self, channel: bytes) -> int:
        """Have the provider claim its due and refund the rest. Returns the refund."""
        async with self._locks[channel]:
            account = await self._refresh(channel)
            if self._drawing[channel]:
                raise MeshError("a job is still running on it")
            refund = account.free
            self._ledger.save_account(replace(account, state="closing"))
            await self._ledger.flush()
            if account.balance > account.claimed:
                try:
                    await self._ask(account.peer, Close(channel=channel, voucher=account.voucher))
                except PeerError as error:
                    raise MeshError(f"its provider did not refund it ({error}); try again later") from None
            account = await self._refresh(channel)
            if account.free:
                raise MeshError("its provider said that it had refunded it, but the chain says otherwise")
            if account.deposit is None:
                self._ledger.save_account(replace(account, state="closed"))
        await self._ledger.flush()
        return refund

    async def _ask(self, peer: str, request: Fund | Close) -> None:
        contact = self._floor.directory.contact(peer)
        await self._floor.links.request(contact, request, Done, within_s=limits.FUNDING_S - limits.REPLY_S)


def _channel(deal: Deal) -> bytes:
    assert deal.channel, "a free lease never touches the funds"
    return deal.channel
