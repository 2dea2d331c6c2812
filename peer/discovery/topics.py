"""The gossip topics on which records travel: one for each family of GPU."""

from collections.abc import Iterable

from meshpeer.gpu.catalogue import FAMILIES, OTHER
from meshpeer.protocol.records import GpuKind
from meshpeer.protocol.signed import Mesh


def _topic(mesh: Mesh, family: str) -> str:
    return f"meshpeer/1/{mesh.id}/{family}"


def all_topics(mesh: Mesh) -> list[str]:
    return [_topic(mesh, family) for family in (*FAMILIES, OTHER)]


def topics_of(mesh: Mesh, gpus: Iterable[GpuKind]) -> list[str]:
    return sorted({_topic(mesh, gpu.family) for gpu in gpus}) or [_topic(mesh, OTHER)]
