"""The histograms that an agent exports as metrics."""

from typing import NamedTuple

from prometheus_client import Histogram

BUCKETS_S = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800


class Timings(NamedTuple):
    auction: Histogram
    start: Histogram


def _histogram(name: str, description: str) -> Histogram:
    return Histogram(f"meshpeer_{name}_seconds", description, buckets=BUCKETS_S, registry=None)


def new_timings() -> Timings:
    return Timings(
        auction=_histogram("auction", "From asking for bids to the award"),
        start=_histogram("start", "From the award until the job runs"),
    )
