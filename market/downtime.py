"""When a host that has announced a stop ends its leases, and when its buyers accept that as planned."""

from meshpeer.protocol.records import Downtime

MOVE_MS = 5 * 60_000  # jobs are stopped this long before a downtime, so that they can save and be collected
NOTICE_MS = 5 * 60_000  # a buyer must be told at least this long before its running job is stopped
SHORTEST_LEASE_MS = 60_000
EARLY_MS = 30_000  # how far the two clocks may disagree on when a planned stop is due
# A job with no time-out may run for any time. So a host that ends its leases within a day counts as dearer.
LONG_ENOUGH_MS = 24 * 3_600_000
ENDS_SOON_PENALTY = 2


def time_left_ms(downtime: Downtime | None, now_ms: int) -> int | None:
    """Return for how long jobs may still run, or None if no downtime lies ahead."""
    if downtime is None or (downtime.ends_ms is not None and now_ms >= downtime.ends_ms):
        return None
    return max(downtime.starts_ms - MOVE_MS - now_ms, 0)


def ending_penalty(lasts_ms: int | None, timeout_ms: int | None) -> int:
    """The factor on a bid's cost for the risk that its lease ends before the job does."""
    may_be_cut_short = lasts_ms is not None and timeout_ms is None and lasts_ms < LONG_ENOUGH_MS
    return ENDS_SOON_PENALTY if may_be_cut_short else 1
