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
    leases = ledger.leases_of(live.job.root)
    return budget - sum(row.deal.max_cost if row.ended_ms is None else row.cost for row in leases)


def slice_of(free: int, live: LiveJob, rate: int) -> int:
    if live.job.spec.budget is None or live.job.spec.most_leases == 1:
        return free
    return min(-(-free // live.job.spec.most_leases), rent(rate, SLICE_MS) + bool(rate))
