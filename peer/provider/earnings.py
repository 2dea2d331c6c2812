"""What a provider has earned, as its ledger has it."""

from pydantic import BaseModel

from meshpeer.ledger.eip712 import checksummed
from meshpeer.ledger.store import Ledger
from meshpeer.peer.provider.till import Till


class Earnings(BaseModel):
    payout_address: str | None
    earned: int
    claimed: int
    unclaimed: int
    leases: int
    billed_ms: int
    claimed_now: int = 0


async def report(ledger: Ledger, till: Till | None, *, claim: bool) -> Earnings:
    claimed_now = await till.claim() if till and claim else 0
    accounts, (leases, billed_ms) = ledger.accounts.values(), ledger.lease_totals()
    return Earnings(
        payout_address=checksummed(till.terms.receiver) if till else None,
        earned=sum(account.claimed + account.unclaimed for account in accounts),
        claimed=sum(account.claimed for account in accounts),
        unclaimed=sum(account.unclaimed for account in accounts),
        leases=leases,
        billed_ms=billed_ms,
        claimed_now=claimed_now,
    )
