"""What each kind of runtime can do. Buyer and provider ask this table, and never compare a runtime's name."""

from typing import Literal, NamedTuple

from meshpeer.protocol import limits

RuntimeName = Literal["process", "container", "browser"]


class RuntimeKind(NamedTuple):
    isolates: bool  # whether it may run a stranger's job
    needs_image: bool = False
    start_ms: int = 5000  # how soon a host promises to start a job, unless its operator says otherwise
    max_gpus: int | None = None  # for one lease
    writes_workdir: bool = True
    may_use_internet: bool = True  # where its host allows that
    uses_volunteers_gpus: bool = False
    blames_unseen_time: bool = False  # whether a job that its host loses sight of is likely to be hiding


_KINDS: dict[str, RuntimeKind] = {
    "process": RuntimeKind(isolates=False),
    "container": RuntimeKind(
        isolates=True, needs_image=True, start_ms=limits.START_MS, blames_unseen_time=True
    ),
    "browser": RuntimeKind(
        isolates=True, max_gpus=1, writes_workdir=False, may_use_internet=False, uses_volunteers_gpus=True
    ),
}


def runtime_kind(name: str) -> RuntimeKind:
    """A name from a newer host, which we do not know, promises no more than a plain process does."""
    return _KINDS.get(name, _KINDS["process"])
