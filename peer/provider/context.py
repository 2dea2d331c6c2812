"""What all of a provider's leases share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import trio

from meshpeer.gpu.backend import Gpu, Gpus, GpuState
from meshpeer.gpu.proof.prover_group import Worker, Workers
from meshpeer.ledger.receipts import Deal
from meshpeer.ledger.store import Ledger
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.interfaces.runtime import Downloads, Runtime
from meshpeer.peer.interfaces.system import World
from meshpeer.peer.provider.inventory import Stock
from meshpeer.peer.provider.payments.channels import Till
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.manifest import Entry
from meshpeer.protocol.records import WEBGPU, Terms

SURVEY_S = 10
PROCESS_START_MS = 5000


class Browsers(Runtime, Protocol):
    def workers(self, gpus: Sequence[Gpu], backend: str) -> AbstractAsyncContextManager[Sequence[Worker]]: ...


@dataclass(frozen=True)
class Premises:
    world: World
    policy: Policy
    ledger: Ledger
    stock: Stock
    gpus: Gpus
    workers: Workers
    runtime: Runtime
    till: Till | None
    downloads: Downloads | None = None
    browsers: Browsers | None = None

    def runtime_for(self, family: str | None) -> Runtime:
        return self.browsers if self.browsers and family == WEBGPU else self.runtime

    def runtime_of(self, deal: Deal) -> Runtime:
        return self.runtime_for(deal.bid.offer.gpu.family)

    def workers_for(self, family: str) -> Workers:
        return self.browsers.workers if self.browsers and family == WEBGPU else self.workers

    @property
    def terms(self) -> Terms | None:
        return self.till.terms if self.till else None

    @property
    def start_ms(self) -> int:
        return self.policy.start_ms or (
            limits.START_MS if self.runtime.name == "container" else PROCESS_START_MS
        )

    def folder(self, deal: Deal) -> Path:
        return self.world.folder / "leases" / deal.lease

    def store(self, deal: Deal) -> Path:
        """A shared one would tell a buyer what others have sent."""
        return self.world.folder / "inputs" / deal.buyer

    async def clear(self, deal: Deal, salvaging: Sequence[Entry] | None, nursery: trio.Nursery) -> None:
        """Remove a lease's folder. Nobody waits for the check of files that could serve again."""
        files, folder = self.world.files, self.folder(deal)
        spent = folder.with_suffix(".spent")

        async def salvage(entries: Sequence[Entry]) -> None:
            with suppress(FileError):
                await files.salvage(self.store(deal), entries, spent / "work")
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

    def finish(self, deal: Deal) -> None:
        if self.till and deal.award.prepay and not deal.award.outright:
            self.till.finish_prepaid(deal)

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]:
        own = [gpu for gpu in gpus if gpu.kind.family != WEBGPU]
        states = [GpuState(fault="its driver hangs")] * len(own)
        with trio.move_on_after(SURVEY_S):
            states = await self.gpus.survey(own)
        self.stock.observe(own, states)
        found = dict(zip(own, states, strict=True))
        return [found.get(gpu, GpuState()) for gpu in gpus]

    async def take_back(
        self, deal: Deal, gpus: Sequence[Gpu], failed: Callable[[str], None] | None = None
    ) -> None:
        """Look first, so that a GPU on which something lingers is not offered."""
        for state in await self.survey(gpus):
            if state.fault and failed:
                failed(state.fault)
        self.stock.release(deal.lease)
