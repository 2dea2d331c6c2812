"""A job that holds one lease at a time. Each member of a larger job is one too."""

from meshpeer.peer.buyer.attempts import Attempts
from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.buyer.job.outcome import Outcome
from meshpeer.peer.buyer.lease import BuyerLease
from meshpeer.peer.buyer.workloads.base import Workload


class SingleJob(Workload):
    def __init__(self, attempts: Attempts, live: LiveJob) -> None:
        self._attempts = attempts
        self._live = live
        self._last_lease: BuyerLease | None = None

    async def run(self) -> Outcome:
        self._last_lease, outcome = await self._attempts.run(self._live)
        return outcome

    async def release(self, reason: str) -> None:
        if self._last_lease:
            await self._attempts.driver.release(self._last_lease, reason)
