"""Following outside prices, and subletting idle GPUs.

A sublet is on disk before its start command runs, and stays until its stop command has succeeded. So
whenever the provider dies, the next one knows each GPU that another market may have.
"""

import json
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.market.outside import OutsidePrice, going_price
from meshpeer.market.subletting import Outlook, SubletTerms, why_lend, why_recall
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.provider.gpu_monitor import GpuMonitor
from meshpeer.protocol import limits
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.records import GpuKind
from meshpeer.protocol.text import format_duration

log = logging.getLogger(__name__)

MIGRATIONS = [
    [
        """CREATE TABLE sublets (
            gpu TEXT PRIMARY KEY, since_ms INTEGER NOT NULL, stop TEXT NOT NULL, settled INTEGER NOT NULL)"""
    ]
]

LOOK_EVERY_S = 2
RETRY_S = 60
WAITING_S = 2 * limits.WAIT_FOR_ROOM_MS / 1000  # a buyer who still waits has asked again by then

Command = Callable[[Sequence[str], str], Awaitable[None]]  # for one GPU; raises MeshError if it fails


@dataclass
class Sublet:
    since_ms: int
    stop: Sequence[str]  # as it was when the GPU left, since the config may change
    settled: bool  # false while it is on its way out or back


class Arbitrage:
    def __init__(
        self,
        system: System,
        policy: Policy,
        monitor: GpuMonitor,
        prices: Callable[[], Sequence[OutsidePrice]],
        command: Command,
    ) -> None:
        """Load the sublets. Do this before the provider serves, so that it bids no GPU that is sublet."""
        self._system = system
        self._policy = policy
        self._monitor = monitor
        self._prices = prices
        self._command = command
        self._inventory = monitor.inventory
        self._terms = policy.sublet
        self._system.db.migrate("sublets", MIGRATIONS)
        self._sublets = {
            row["gpu"]: Sublet(row["since_ms"], json.loads(row["stop"]), bool(row["settled"]))
            for row in self._system.db.all("SELECT * FROM sublets")
        }
        self._inventory.away.update(self._sublets)
        self._used_ms: dict[str, int] = {}
        self._back_ms: dict[str, int] = {}

    async def run(self, booted_ms: int = 0) -> None:
        follows = self._policy.pricing.follow_percent
        handles = {gpu.handle for gpu in self._inventory.devices}
        async with trio.open_nursery() as self._nursery:
            for handle, sublet in self._sublets.items():
                if not (sublet.settled and self._terms and handle in handles and sublet.since_ms > booted_ms):
                    self._recall(handle, "after a restart, it is not sure to be at work there")
            while follows or self._terms:
                going = self._follow()
                if terms := self._terms:
                    for kind, price in going.items():
                        self._sublet(kind, terms, terms.income(price))
                with trio.move_on_after(LOOK_EVERY_S):
                    await self._inventory.changed.wait()

    def _follow(self) -> dict[GpuKind, int | None]:
        inventory = self._inventory
        before = self._inventory.pricing
        prices = self._prices()
        kinds = dict.fromkeys(gpu.kind for gpu in inventory.own)
        going = {kind: going_price(prices, kind, before.listed(kind)) for kind in kinds}
        after = replace(before, going=tuple((kind, price) for kind, price in going.items() if price))
        moved = [kind for kind in kinds if after.price(kind, 0, 1) != before.price(kind, 0, 1)]
        if moved:
            inventory.reprice(after)
        for kind in moved:
            old = before.price(kind, 0, 1)
            new = after.price(kind, 0, 1)
            floor = after.floor
            figures = map(_money, (old, new, going[kind], floor))
            log.info("%s: price from %s to %s; going price %s, floor %s", kind.model, *figures)
        return going

    def _sublet(self, kind: GpuKind, terms: SubletTerms, there: int | None) -> None:
        inventory = self._inventory
        now_ms = self._system.clock.now_ms()
        free = self._inventory.free(kind)
        alike = [gpu for gpu in inventory.devices if gpu.kind == kind]
        away = [gpu for gpu in alike if gpu.handle in self._sublets]
        count, asked_at = inventory.wanted.get(kind, (0, -math.inf))
        if trio.current_time() - asked_at >= WAITING_S:
            count = 0
        lacking = count - len(free) - sum(not self._sublets[gpu.handle].settled for gpu in away)
        floor = inventory.pricing.floor
        for gpu in alike:
            if gpu not in free or gpu.handle not in self._used_ms:
                self._used_ms[gpu.handle] = now_ms
        for gpu in away:
            sublet = self._sublets[gpu.handle]
            outlook = Outlook(inventory.price(kind), there, floor, lacking > 0, now_ms - sublet.since_ms)
            why = why_recall(terms, outlook) if sublet.settled else None
            if why:
                self._recall(gpu.handle, f"{why}; {_figures(outlook)}")
                lacking -= 1
        if inventory.draining:
            return
        for gpu in free:
            home_ms = now_ms - self._back_ms.get(gpu.handle, now_ms - terms.term_ms)
            idle_ms = now_ms - self._used_ms[gpu.handle]
            outlook = Outlook(inventory.price(kind), there, floor, count > 0, home_ms, idle_ms)
            if why := why_lend(terms, outlook):
                log.info("subletting GPU %s: %s; %s", gpu.handle, why, _figures(outlook))
                inventory.away.add(gpu.handle)
                self._save(gpu.handle, Sublet(now_ms, terms.stop, settled=False))
                self._nursery.start_soon(self._lend, gpu, terms)

    def _save(self, handle: str, sublet: Sublet) -> None:
        self._sublets[handle] = sublet
        row = handle, sublet.since_ms, json.dumps(sublet.stop), sublet.settled
        self._system.db.write("INSERT OR REPLACE INTO sublets VALUES (?, ?, ?, ?)", *row)

    async def _lend(self, gpu: Gpu, terms: SubletTerms) -> None:
        await self._system.db.flush()
        try:
            await self._command(terms.start, gpu.handle)
        except MeshError as error:
            self._recall(gpu.handle, f"the start command failed ({error})")
        else:
            self._save(gpu.handle, Sublet(self._system.clock.now_ms(), terms.stop, settled=True))
            await self._system.db.flush()

    def _recall(self, handle: str, why: str) -> None:
        log.info("taking GPU %s back: %s", handle, why)
        self._save(handle, replace(self._sublets[handle], settled=False))
        self._nursery.start_soon(self._end_sublet, handle)

    async def _end_sublet(self, handle: str) -> None:
        await self._system.db.flush()
        while True:
            try:
                await self._command(self._sublets[handle].stop, handle)
                break
            except MeshError as error:
                log.warning("GPU %s stays away, since the stop command failed (%s)", handle, error)
                await trio.sleep(RETRY_S)
        await self._monitor.survey([gpu for gpu in self._inventory.devices if gpu.handle == handle])
        del self._sublets[handle]
        self._system.db.write("DELETE FROM sublets WHERE gpu = ?", handle)
        self._back_ms[handle] = self._system.clock.now_ms()
        await self._system.db.flush()
        self._inventory.away.discard(handle)
        self._inventory.changed.notify_all()


def _money(units: int | None) -> str:
    return "unknown" if units is None else format_usdc(units)


def _figures(now: Outlook) -> str:
    idle = f", idle for {format_duration(now.idle_ms)}" if now.idle_ms else ""
    return f"{_money(now.here)} here, {_money(now.there)} there, floor {_money(now.floor)}{idle}"
