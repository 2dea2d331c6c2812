"""What all of an agent's attempts share."""

from dataclasses import dataclass
from pathlib import Path

from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.auction import Floor
from meshpeer.peer.buyer.funds import Funds
from meshpeer.peer.buyer.jobs import JobStore
from meshpeer.peer.buyer.preferences import Preferences
from meshpeer.peer.buyer.spec import JobSpec
from meshpeer.peer.buyer.trials import TrialStore


@dataclass(frozen=True)
class Desk:
    floor: Floor
    ledger: Ledger
    store: JobStore
    trials: TrialStore
    funds: Funds | None
    preferences: Preferences

    def new_host_limit(self, spec: JobSpec) -> int:
        return self.preferences.new_host_limit if spec.new_host_limit is None else spec.new_host_limit

    @property
    def snapshots(self) -> Path:
        return self.floor.world.folder / "snapshots"

    def log(self, job: str) -> Path:
        return self.floor.world.folder / "logs" / job

    def checkpoints(self, job: str) -> Path:
        return self.floor.world.folder / "checkpoints" / job

    @property
    def results(self) -> Path:
        return self.floor.world.folder / "results"
