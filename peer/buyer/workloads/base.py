"""The one interface behind which each kind of job is run."""

from collections.abc import Callable, Container
from typing import Protocol

from meshpeer.peer.buyer.job.hooks import LeaseHooks
from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.buyer.job.model import Job
from meshpeer.peer.buyer.job.outcome import Outcome

# Starts a member job, with its hooks, under its parent.
Launcher = Callable[[Job, LeaseHooks, LiveJob], LiveJob]


class Workload(Protocol):
    @property
    def delivered_trials(self) -> Container[int]:
        """The trials whose outputs are in the user's folder already."""
        return ()

    def open(self) -> None:
        """Set up what the user is told of at submission, such as a service's URL."""
        return

    async def run(self) -> Outcome: ...

    async def release(self, reason: str) -> None:
        """Let go of the last lease. The job's end has been written, and its results are safe."""
        return
