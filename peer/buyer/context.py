"""What all of an agent's attempts share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from prometheus_client import Histogram

from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.job.model import Job
from meshpeer.peer.buyer.job.secrets import Secrets
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.buyer.job.store import JobStore
from meshpeer.peer.buyer.payments.channels import Funds
from meshpeer.peer.buyer.steps.auction import MarketContext
from meshpeer.peer.buyer.workloads.sweep.trials import TrialStore
from meshpeer.peer.config.preferences import NEW_HOST_LIMIT, Preferences
from meshpeer.peer.interfaces.system import System
from meshpeer.protocol import limits


class Timings(NamedTuple):
    auction: Histogram
    start: Histogram


def new_timings() -> Timings:
    buckets = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600, 1800
    about = {"auction": "From asking for bids to the award", "start": "From the award until the job runs"}
    return Timings(
        *(
            Histogram(f"meshpeer_{name}_seconds", text, buckets=buckets, registry=None)
            for name, text in about.items()
        )
    )


@dataclass(frozen=True)
class BuyerContext:
    market: MarketContext
    ledger: Ledger
    store: JobStore
    trials: TrialStore
    funds: Funds | None
    preferences: Preferences
    secrets: Secrets = field(default_factory=Secrets)
    budgets: dict[str, int] = field(default_factory=dict)  # of the unfinished jobs, by id
    timings: Timings = field(default_factory=new_timings)

    @property
    def system(self) -> System:
        return self.market.system

    def _given_limit(self, spec: JobSpec) -> int | None:
        return self.preferences.new_host_limit if spec.new_host_limit is None else spec.new_host_limit

    def spend_limit(self, spec: JobSpec) -> int:
        """The most to spend at a new host. Only a limit that the user set stops a job below its budget."""
        if (given := self._given_limit(spec)) is not None:
            return given
        return limits.AMOUNT if spec.budget else NEW_HOST_LIMIT

    def lock_limit(self, spec: JobSpec) -> int:
        """The most to lock at all new hosts together. By default it leaves room for every job's budget."""
        given = self._given_limit(spec)
        return NEW_HOST_LIMIT + sum(self.budgets.values()) if given is None else given

    @property
    def snapshots(self) -> Path:
        return self.system.folder / "snapshots"

    @property
    def uploads(self) -> Path:
        return self.system.folder / "uploads"

    def log(self, job: str) -> Path:
        return self.system.folder / "logs" / job

    def checkpoints(self, job: str) -> Path:
        return self.system.folder / "checkpoints" / job

    @property
    def results(self) -> Path:
        return self.system.folder / "results"

    def upload_of(self, job: Job) -> Path | None:
        """Its directory, if that is our own copy of what a browser sent."""
        return Path(job.spec.dir) if job.spec.dir and Path(job.spec.dir).parent == self.uploads else None
