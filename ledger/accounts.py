"""One side's account of a channel, and the rules for changing it."""

from dataclasses import dataclass, replace
from typing import Literal

from meshpeer.ledger.chain import OnChain
from meshpeer.ledger.vouchers import voucher_signer
from meshpeer.protocol.deals import ChannelConfig, Deposit, Voucher
from meshpeer.protocol.errors import PeerFault
from meshpeer.protocol.records import Terms
from meshpeer.protocol.signed import Token


@dataclass(frozen=True)
class Account:
    id: bytes
    peer: str  # the other side
    config: ChannelConfig
    state: Literal["open", "closing", "closed"] = "open"  # never back: a top-up would revive old vouchers
    balance: int = 0  # confirmed on the chain, with what was claimed
    claimed: int = 0
    owed: int = 0  # the sum of the countersigned receipts
    voucher: Voucher | None = None  # the highest
    deposit: Deposit | None = None  # signed by the buyer, and not yet seen on the chain

    @property
    def signed(self) -> int:
        return self.voucher.amount if self.voucher else 0

    @property
    def free(self) -> int:
        return max(self.balance - max(self.signed, self.claimed), 0)

    @property
    def unclaimed(self) -> int:
        return max(min(self.signed, self.balance) - self.claimed, 0)


def observe(account: Account, seen: OnChain) -> Account:
    landed = account.deposit is not None and seen.balance >= account.balance + account.deposit.amount
    return replace(
        account,
        balance=seen.balance,
        claimed=seen.claimed,
        owed=seen.claimed if seen.claimed > account.signed else account.owed,  # our own record was lost
        deposit=None if landed else account.deposit,
        state="closing" if seen.withdrawing and account.state == "open" else account.state,
    )


def follows(config: ChannelConfig, token: Token, terms: Terms) -> bool:
    """Whether the contract would pay this provider from the channel, on its terms."""
    return (
        config.token == token.address
        and config.receiver == terms.receiver
        and config.receiver_authorizer == terms.authorizer
        and config.withdraw_delay == terms.withdraw_delay_s
        and int(config.payer_authorizer, 16) != 0  # zero lets the payer use signatures that it can revoke
    )


def check_voucher(chain_id: int, channel: bytes, config: ChannelConfig, voucher: Voucher) -> None:
    if voucher.channel != channel:
        raise PeerFault("the voucher is for another channel")
    if voucher_signer(chain_id, voucher) != config.payer_authorizer:
        raise PeerFault("the voucher's signature is not one that the contract would accept")


def credit(account: Account, chain_id: int, voucher: Voucher, due: int) -> Account:
    """Take a voucher as payment of `due` more.

    Leases share the channel and their vouchers may cross, so the highest one is what must cover the sum.
    """
    check_voucher(chain_id, account.id, account.config, voucher)
    if voucher.amount > account.balance:
        raise PeerFault("the voucher is for more than the channel holds")
    if max(voucher.amount, account.signed) < account.owed + due:
        raise PeerFault("the voucher is old, or for too little")
    highest = voucher if voucher.amount >= account.signed else account.voucher
    return replace(account, voucher=highest, owed=account.owed + due)
