"""Run jobs on the mesh from Python. See docs/sdk.md."""

from meshpeer.protocol.errors import InputError, MeshError, NotFound
from meshpeer.sdk.client import AgentLost
from meshpeer.sdk.jobs import Event, Job, JobFailed, Output, Result
from meshpeer.sdk.mesh import Mesh

__all__ = [
    "AgentLost",
    "Event",
    "InputError",
    "Job",
    "JobFailed",
    "Mesh",
    "MeshError",
    "NotFound",
    "Output",
    "Result",
]
