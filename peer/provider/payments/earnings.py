"""What a provider has earned, as its ledger has it."""

from meshpeer.ledger.eip712 import checksummed
from meshpeer.ledger.store import Ledger
from meshpeer.peer.payments_report import Question, Statement, answer
from meshpeer.peer.provider.payments.channels import ProviderChannels
from meshpeer.peer.provider.payments.settlement import AWAITING_PAYOUT


class Earnings(Statement):
    payout_address: str | None
    earned: int
    claimed: int
    unclaimed: int
    awaiting_payout: int  # a part of `claimed`, which has not reached the payout address
    payout_problem: str | None
    leases: int
    billed_ms: int
    claimed_now: int = 0


def totals(ledger: Ledger) -> tuple[int, int]:
    """What is claimed, and what is not yet."""
    accounts = ledger.accounts.values()
    claimed = ledger.books.outside_channels + sum(account.claimed for account in accounts)
    unclaimed = sum(account.unclaimed for account in accounts)
    return claimed, unclaimed


async def report(
    ledger: Ledger, channels: ProviderChannels | None, question: Question, *, claim: bool = False
) -> Earnings:
    claimed_now = await channels.settlement.claim() if channels and claim else 0
    statement = await answer(ledger, channels.chain_watcher.channel_sync if channels else None, question)
    claimed, unclaimed = totals(ledger)
    return Earnings(
        **dict(statement),
        payout_address=checksummed(channels.terms.receiver) if channels else None,
        earned=claimed + unclaimed,
        claimed=claimed,
        unclaimed=unclaimed,
        awaiting_payout=ledger.marked(AWAITING_PAYOUT) or 0,
        payout_problem=channels.chain_watcher.token_block if channels else None,
        leases=ledger.leases_started(),
        billed_ms=ledger.books.billed_ms,
        claimed_now=claimed_now,
    )
