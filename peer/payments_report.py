"""The books as either side reports them: by job or by period, and checked against the chain."""

from collections.abc import Sequence
from datetime import date

from pydantic import BaseModel

from meshpeer.ledger.books import Grouping
from meshpeer.ledger.channel_sync import ChannelSync
from meshpeer.ledger.store import Ledger


class Question(BaseModel):
    by: Grouping | None = None
    since: date | None = None
    until: date | None = None  # included
    reconcile: bool = False


class ChannelCheck(BaseModel):
    id: str
    peer: str
    state: str
    booked: int
    signed: int
    balance: int  # this and `claimed` are the chain's
    claimed: int
    unclaimed: int
    differences: Sequence[str]


class Reconciliation(BaseModel):
    agrees: bool
    booked: int
    claimed: int
    unclaimed: int
    unbooked: int  # vouchers beyond this ledger's receipts; entered when their channel closes
    paid_outright: int  # by `exact` transfers, which use no channel
    channels: list[ChannelCheck]


class Statement(BaseModel):
    by: Grouping | None = None
    lines: list[dict[str, object]] | None = None
    total: int | None = None
    reconciliation: Reconciliation | None = None


async def answer(ledger: Ledger, channel_sync: ChannelSync | None, question: Question) -> Statement:
    statement = Statement()
    by = question.by
    if not by and (question.since or question.until):
        by = "job"
    if by:
        lines = ledger.books.lines(by, question.since, question.until)
        statement = Statement(
            by=by, lines=[line.named(by) for line in lines], total=sum(x.amount for x in lines)
        )
    if question.reconcile:
        statement.reconciliation = await _reconcile(ledger, channel_sync)
    return statement


async def _reconcile(ledger: Ledger, channel_sync: ChannelSync | None) -> Reconciliation:
    """Compare the books with the chain. This covers all time, since a channel's totals have no dates."""
    if channel_sync:
        await channel_sync.refresh_all(list(ledger.accounts.values()))
        await ledger.flush()
    checks = []
    for account in ledger.accounts.values():
        booked, differences = ledger.books.compare(account)
        if booked or account.balance:
            checks.append(
                ChannelCheck(
                    id="0x" + account.id.hex(),
                    peer=account.peer,
                    state=account.state,
                    booked=booked,
                    signed=account.signed,
                    balance=account.balance,
                    claimed=account.claimed,
                    unclaimed=account.unclaimed,
                    differences=differences,
                )
            )
    outright = ledger.books.outside_channels
    return Reconciliation(
        agrees=not any(check.differences for check in checks),
        booked=outright + sum(check.booked for check in checks),
        claimed=sum(check.claimed for check in checks),
        unclaimed=sum(check.unclaimed for check in checks),
        unbooked=sum(max(check.claimed + check.unclaimed - check.booked, 0) for check in checks),
        paid_outright=outright,
        channels=checks,
    )
