"""Everything that a provider holds for one lease, from its award until its release."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.market.lease_state import LeaseState
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.provider.environments.job import Order
from meshpeer.peer.provider.files.workspace import Workspace
from meshpeer.peer.provider.running_lease import RunningLease
from meshpeer.peer.provider.steps.reconnect import StagingReconnect
from meshpeer.peer.provider.workloads.overlay import OverlayNetwork


@dataclass(eq=False)
class ProviderLease:
    terms: LeaseTerms  # as awarded; `running` has them with any extension
    workspace: Workspace
    state: LeaseState = field(default_factory=LeaseState)
    reconnect: StagingReconnect | None = None  # while the buyer may come back to finish its upload
    environment: Order | None = None  # once the buyer has asked for one
    overlay: OverlayNetwork | None = None  # to the job's other nodes
    running: RunningLease | None = None  # from the job's start until its results are let go
    link: Link | None = None  # on which the buyer follows the job


def running_among(leases: Iterable[ProviderLease]) -> list[RunningLease]:
    """The leases whose jobs have started."""
    return [lease.running for lease in leases if lease.running]
