"""What all of an agent's attempts share."""

from dataclasses import dataclass
from pathlib import Path

from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.auction import Floor
from meshpeer.peer.buyer.funds import Funds
from meshpeer.peer.buyer.jobs import JobStore


@dataclass(frozen=True)
class Desk:
    floor: Floor
    ledger: Ledger
    store: JobStore
    funds: Funds | None

    @property
    def snapshots(self) -> Path:
        return self.floor.world.folder / "snapshots"

    @property
    def results(self) -> Path:
        return self.floor.world.folder / "results"
