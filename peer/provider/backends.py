"""A provider's runtimes. Each comes with its GPUs and their provers, and a GPU's family chooses one."""

from collections.abc import Mapping
from typing import NamedTuple

from meshpeer.gpu.backend import Gpus
from meshpeer.gpu.proof.prover_group import Workers
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.peer.interfaces.runtime import Runtime


class Backend(NamedTuple):
    runtime: Runtime
    gpus: Gpus
    provers: Workers


class Backends:
    def __init__(self, default: Backend, by_family: Mapping[str, Backend] | None = None) -> None:
        self.default = default  # it is the one that the host's record describes
        self._by_family = by_family or {}

    @property
    def all(self) -> list[Backend]:
        return [self.default, *self._by_family.values()]

    def for_family(self, family: str | None) -> Backend:
        return self._by_family.get(family or "", self.default)

    def runtime_of(self, terms: LeaseTerms) -> Runtime:
        return self.for_family(terms.bid.offer.gpu.family).runtime

    def disk_bytes(self, terms: LeaseTerms) -> int:
        """How much the lease may store."""
        return self.runtime_of(terms).disk_bytes(terms.bid.offer.count)
