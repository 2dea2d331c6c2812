"""What all of a provider's leases share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import trio

from meshpeer.gpu.backend import Gpu, Gpus, GpuState
from meshpeer.gpu.proof.prover_group import Worker, Workers
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.ledger.store import Ledger
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.interfaces.runtime import Downloads, Runtime
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.provider.inventory import GpuInventory
from meshpeer.peer.provider.payments.channels import ProviderChannels
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.manifest import Entry
from meshpeer.protocol.records import WEBGPU, Terms

SURVEY_S = 10


class Browsers(Runtime, Protocol):
    def workers(self, gpus: Sequence[Gpu], backend: str) -> AbstractAsyncContextManager[Sequence[Worker]]: ...


@dataclass(frozen=True)
class ProviderContext:
    system: System
    policy: Policy
    ledger: Ledger
    inventory: GpuInventory
    gpus: Gpus
    workers: Workers
    runtime: Runtime
    channels: ProviderChannels | None
    downloads: Downloads | None = None
    browsers: Browsers | None = None

    def runtime_for(self, family: str | None) -> Runtime:
        return self.browsers if self.browsers and family == WEBGPU else self.runtime

    def runtime_of(self, terms: LeaseTerms) -> Runtime:
        return self.runtime_for(terms.bid.offer.gpu.family)

    def workers_for(self, family: str) -> Workers:
        return self.browsers.workers if self.browsers and family == WEBGPU else self.workers

    @property
    def terms(self) -> Terms | None:
        return self.channels.terms if self.channels else None

    @property
    def start_ms(self) -> int:
        return self.policy.start_ms or self.runtime.kind.start_ms

    def folder(self, terms: LeaseTerms) -> Path:
        return self.system.folder / "leases" / terms.lease

    def store(self, terms: LeaseTerms) -> Path:
        """A shared one would tell a buyer what others have sent."""
        return self.system.folder / "inputs" / terms.buyer

    async def clear(
        self, terms: LeaseTerms, salvaging: Sequence[Entry] | None, nursery: trio.Nursery
    ) -> None:
        """Remove a lease's folder. Nobody waits for the check of files that could serve again."""
        files, folder = self.system.files, self.folder(terms)
        spent = folder.with_suffix(".spent")

        async def salvage(entries: Sequence[Entry]) -> None:
            with suppress(FileError):
                await files.salvage(self.store(terms), entries, spent / "work")
            with suppress(FileError):
                await files.remove(spent)

        with suppress(FileError):
            if salvaging:
                files.move(folder, spent)
                nursery.start_soon(salvage, salvaging)
        with suppress(FileError):
            await files.remove(folder)

    def knows(self, buyer: str) -> bool:
        """A buyer who is listed, or who has paid more than a new identity would care to."""
        paid = (account.due for account in self.ledger.accounts.values() if account.peer == buyer)
        return buyer in self.policy.allow or sum(paid) >= self.policy.least_deposit

    def finish(self, terms: LeaseTerms) -> None:
        if self.channels and terms.scheme.prepayment and terms.scheme.has_agent:
            self.channels.finish_prepaid(terms)

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]:
        own = [gpu for gpu in gpus if gpu.kind.family != WEBGPU]
        states = [GpuState(fault="its driver hangs")] * len(own)
        with trio.move_on_after(SURVEY_S):
            states = await self.gpus.survey(own)
        self.inventory.observe(own, states)
        found = dict(zip(own, states, strict=True))
        return [found.get(gpu, GpuState()) for gpu in gpus]

    async def release_gpus(
        self, terms: LeaseTerms, gpus: Sequence[Gpu], failed: Callable[[str], None] | None = None
    ) -> None:
        """Look first, so that a GPU on which something lingers is not offered."""
        for state in await self.survey(gpus):
            if state.fault and failed:
                failed(state.fault)
        self.inventory.release(terms.lease)
