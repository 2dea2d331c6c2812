"""The volunteers who are here: letting them in, offering them as GPUs, and lending them out."""

import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.challenge import examine
from meshpeer.gpu.proof.plan import LEAST_OPS_PER_S, plan_for
from meshpeer.gpu.proof.prover import Prover
from meshpeer.gpu.proof.prover_group import ProverGroup, Worker
from meshpeer.gpu.proof.workers import ThreadWorker
from meshpeer.peer.concurrency import Notifier, race
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.provider.inventory import GpuInventory, MaxGpusPerJob
from meshpeer.peer.runtimes.browser.accounts import Accounts
from meshpeer.peer.runtimes.browser.memory import Memory
from meshpeer.peer.runtimes.browser.tab import Tab, TabKernel
from meshpeer.protocol.errors import LinkLost, MeshError, Refused
from meshpeer.protocol.records import WEBGPU, Benchmark, GpuKind

log = logging.getLogger(__name__)

MOST_TABS, EXAMS_AT_ONCE, MOST_STRIKES = 1000, 8, 3
PLAY_OPS_PER_S = 3 * 10**7  # so that a devnet takes a browser's software renderer
WAIT_S = 30


class NobodyFree(Refused):
    """None came free in time, or none is left that has not had the task."""


def prover_in(tab: Tab) -> Worker:
    return ThreadWorker(Prover(TabKernel(tab), 0))


class Pool:
    """All are sold as one kind of GPU, at the speed that each had to show."""

    def __init__(self, system: System, inventory: GpuInventory, accounts: Accounts) -> None:
        play = system.mesh.is_devnet
        self.kind = GpuKind(model="WebGPU", family=WEBGPU, vram_bytes=0, simulated=play)
        self.tabs: set[Tab] = set()
        self.accounts, self.memory = accounts, Memory()
        self._claim = Benchmark(backend=WEBGPU, ops_per_s=PLAY_OPS_PER_S if play else LEAST_OPS_PER_S)
        self._system, self._inventory = system, inventory
        self._idle: list[Tab] = []
        self._changed = Notifier()
        self._exams = trio.CapacityLimiter(EXAMS_AT_ONCE)

    async def host(self, tab: Tab, address: str | None) -> None:
        """Until it leaves. Raises Refused if it may not stay."""
        self._require_welcome(tab)
        try:
            await race(tab.attend, lambda: self._admit(tab, address))
        finally:
            if tab in self.tabs:
                self.tabs.remove(tab)
                self._idle = [other for other in self._idle if other is not tab]
                self._replace_gpus()
        self._require_welcome(tab)

    def _require_welcome(self, tab: Tab) -> None:
        if self.accounts.of(tab.key).dropped:
            raise Refused("Results from this browser differed from those of two others, so it was dropped.")
        if tab.strikes >= MOST_STRIKES:
            raise Refused("This GPU keeps failing tasks that others can do.")
        if len(self.tabs) >= MOST_TABS:
            raise Refused("This host has all the volunteers that it can take. Try again later.")

    async def _admit(self, tab: Tab, address: str | None) -> None:
        async with self._exams:
            fault = await self._examine(tab) and await self._examine(tab)  # once may be the network
        if fault:
            raise Refused(f"This GPU did not pass the check: {fault}.")
        self._require_welcome(tab)  # others may have come meanwhile
        self.accounts.open(tab.key, address)
        self.tabs.add(tab)
        self._idle.append(tab)
        self._replace_gpus()
        await self.report(tab)
        await trio.sleep_forever()

    async def _examine(self, tab: Tab) -> str | None:
        team, system = ProverGroup([prover_in(tab)], plan_for(self.kind, self._claim)), self._system
        with trio.move_on_after(WAIT_S):
            try:
                await team.warm()
                verdict = await examine(
                    team, team.plan, 1, self._claim.ops_per_s, system.clock.random, system.compute
                )
            except LinkLost:
                raise
            except (MeshError, IndexError) as error:  # too few digests to open
                return str(error)
            return verdict.wrong or (verdict.slow and "it is too slow, or its connection is")
        return "it is too slow"

    def _replace_gpus(self) -> None:
        count = len(self.tabs)
        offered = count if count < 10 else count // 10 * 10  # each change is gossiped
        slots = [Gpu(f"{WEBGPU}-{number}", self.kind) for number in range(count)]
        self._inventory.replace_gpus(
            slots, {self.kind: self._claim}, {self.kind: MaxGpusPerJob(offered, 1)}, WEBGPU
        )
        self._changed.notify_all()

    async def report(self, tab: Tab) -> None:
        with suppress(LinkLost):
            await tab.tell("account", **self.accounts.of(tab.key)._asdict())

    async def pay(self, least: int, *, retry_now: bool = False) -> None:
        """Send the payouts that are due, and tell the tabs whose volunteers were paid."""
        if self.accounts.payouts is None:
            return
        paid = await self.accounts.payouts.pay(least, retry_now=retry_now)
        for tab in [tab for tab in self.tabs if tab.key in paid]:
            await self.report(tab)

    def drop(self, key: str) -> None:
        log.warning("volunteer %s is dropped: two others agreed on another result", key[:8])
        self.accounts.drop(key)
        for tab in self.tabs:
            if tab.key == key:
                tab.dismiss("it was dropped")

    def strike(self, tab: Tab) -> None:
        """It may only be a small GPU, so it keeps its earnings."""
        tab.strikes += 1
        if tab.strikes >= MOST_STRIKES:
            tab.dismiss("it keeps failing")

    def has_other(self, keys: Collection[str]) -> bool:
        return any(tab.key not in keys and not tab.gone for tab in self.tabs)

    @asynccontextmanager
    async def lend(
        self, program: str = "", but: Collection[str] = (), within_s: float = WAIT_S
    ) -> AsyncIterator[Tab]:
        """One that has the program, if any does."""

        def fitting() -> list[Tab]:
            return [tab for tab in self._idle if tab.key not in but and not tab.gone]

        with trio.move_on_after(within_s):
            await self._changed.until(lambda: fitting() or (but and not self.has_other(but)))
        if not (tabs := fitting()):
            raise NobodyFree("its volunteers have gone")
        self._idle.remove(tab := max(tabs, key=lambda each: (-each.strikes, program in each.blobs)))
        try:
            yield tab
        finally:
            if tab in self.tabs:
                self._idle.append(tab)
                self._changed.notify_all()
