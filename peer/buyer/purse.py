"""One budget for all of a job's leases. What the open ones may cost and the ended ones did is within it.

A lease that runs alone is promised all that is left. One of several gets a slice, and then more as it needs.
"""

from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.jobs import LiveJob
from meshpeer.protocol import limits
from meshpeer.protocol.money import rent

SLICE_MS = 30 * 60_000  # longer than a deposit lasts, since deposits are sized by what leases may cost


def unpromised(ledger: Ledger, live: LiveJob) -> int:
    if (budget := live.job.spec.budget) is None:
        return limits.AMOUNT
    if not live.job.spec.prepay_ms:
        return budget - ledger.promised(live.job.root)
    return budget - sum(
        row.cost if row.ended_ms else row.deal.max_cost for row in ledger.leases_of(live.job.id)
    )


def slice_of(free: int, live: LiveJob, rate: int) -> int:
    if live.job.spec.budget is None or live.job.spec.most_leases == 1:
        return free
    if not rate:
        return 0
    # In proportion to its rate, and half of what would be fair, so that all run out at about the same time.
    hired = [each.deal.rate for each in (live.parent or live).members if each.deal]
    all_rates = sum(hired) + rate * (live.job.spec.most_leases - len(hired))
    return min(-(-free * rate // (2 * max(all_rates, rate))), rent(rate, SLICE_MS) + 1)
