"""Run jobs on the mesh from Python. See docs/sdk.md."""

from typing import TYPE_CHECKING

from meshpeer.protocol.errors import Forbidden, InputError, MeshError, NotFound
from meshpeer.sdk.client import AgentLost
from meshpeer.sdk.jobs import (
    BudgetSpent,
    HostsFailed,
    Job,
    JobCancelled,
    JobFailed,
    JobTimedOut,
    NoHost,
    Result,
)
from meshpeer.sdk.logs import Event, Output
from meshpeer.sdk.mesh import Mesh
from meshpeer.sdk.sweeps import Sweep, Trial, Trials

if TYPE_CHECKING:
    from meshpeer.sdk.aio import AsyncMesh
else:

    def __getattr__(name):
        """Import AsyncMesh on first use, so that other programs do not wait for asyncio to load."""
        if name != "AsyncMesh":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from meshpeer.sdk.aio import AsyncMesh

        return AsyncMesh


__all__ = [
    "AgentLost",
    "AsyncMesh",
    "BudgetSpent",
    "Event",
    "Forbidden",
    "HostsFailed",
    "InputError",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobTimedOut",
    "Mesh",
    "MeshError",
    "NoHost",
    "NotFound",
    "Output",
    "Result",
    "Sweep",
    "Trial",
    "Trials",
]
