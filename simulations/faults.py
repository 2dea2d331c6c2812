"""Injects random faults. Each heals after a while, except that a host which leaves never returns."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any

import trio

from meshpeer.simulations.fakes.network import Partition
from meshpeer.simulations.scenario import Faults
from meshpeer.simulations.simulator import SimNode, Simulation

# A crash comes within this many database writes. An idle node crashes after this many seconds.
FUSE_WRITES = 30
FUSE_S = 20


class FaultInjector:
    def __init__(
        self,
        sim: Simulation,
        faults: Faults,
        random: Random,
        buyers: list[SimNode[Any]],
        replace: Callable[[], Awaitable[None]],
    ) -> None:
        self.injected: Counter[str] = Counter()
        self.gone: set[str] = set()
        self._sim = sim
        self._faults = faults
        self._random = random
        self._buyers = buyers
        self._replace = replace
        self._broken: set[str] = set()

    async def run(self, for_s: float) -> None:
        """Inject faults for `for_s` seconds, and return once the last one has healed."""
        providers = len(self._sim.providers)
        until = trio.current_time() + for_s
        nodes = providers + len(self._buyers)
        # For each kind of fault: how many targets its hourly rate applies to, and how to inject it.
        kinds: dict[str, tuple[int, Callable[[], Awaitable[None]]]] = {
            "cuts": (nodes, self._cut),
            "crashes": (nodes, self._crash),
            "full_disks": (nodes, self._fill_disk),
            "rpc_outages": (nodes, self._lose_chain),
            "leaving": (providers, self._leave),
            "partitions": (1, lambda: self._partition(one_way=False)),
            "one_way_partitions": (1, lambda: self._partition(one_way=True)),
            "chain_stalls": (1, self._stall),
            "reorganisations": (1, self._reorganise),
        }
        rates = [getattr(self._faults, kind) * targets / 3600 for kind, (targets, _) in kinds.items()]
        total_rate = sum(rates)
        async with trio.open_nursery() as nursery:
            while total_rate:
                at = trio.current_time() + self._random.expovariate(total_rate)
                if at >= until:
                    break
                await trio.sleep_until(at)
                (kind,) = self._random.choices(list(kinds), rates)
                self.injected[kind] += 1
                _, inject = kinds[kind]
                nursery.start_soon(inject)

    def _lasting_s(self) -> float:
        """Draw a fault's duration. It is log-uniform, since short faults find as many bugs as long ones."""
        return math.exp(self._random.uniform(*map(math.log, self._faults.lasting))) / 1000

    def _victim(self, buyers_too: bool = True) -> SimNode[Any] | None:
        providers = self._sim.providers
        candidates = len(providers) + (len(self._buyers) if buyers_too else 0)
        for _ in range(20):
            pick = self._random.randrange(candidates)
            node = providers[pick] if pick < len(providers) else self._buyers[pick - len(providers)]
            if node.up and node.id not in self._broken:
                return node
        return None

    async def _break_node(self, fault: Callable[[SimNode[Any]], Awaitable[None]]) -> None:
        """Apply a fault to a random node, and restart the node if the fault stopped it."""
        if node := self._victim():
            self._broken.add(node.id)
            await fault(node)
            if not node.up:
                await node.down.wait()
                await node.start()
            self._broken.remove(node.id)

    async def _cut(self) -> None:
        if node := self._victim():
            for stream in list(node.network.streams):
                stream.cut()

    async def _crash(self) -> None:
        async def at_some_write(node: SimNode[Any]) -> None:
            node.db.fuse = self._random.randrange(FUSE_WRITES), node.kill
            with trio.move_on_after(FUSE_S):
                await node.down.wait()
            node.db.fuse = None
            await node.crash()
            await trio.sleep(self._lasting_s())

        await self._break_node(at_some_write)

    async def _fill_disk(self) -> None:
        async def fill(node: SimNode[Any]) -> None:
            node.files.full = True
            if self._random.random() < 0.5:  # the ledger's reserve is used up too, which stops the node
                node.db.fuse = 0, node.kill
            await trio.sleep(self._lasting_s())
            node.files.full = False
            node.db.fuse = None

        await self._break_node(fill)

    async def _lose_chain(self) -> None:
        async def lose(node: SimNode[Any]) -> None:
            node.chain.reachable = False
            await trio.sleep(self._lasting_s())
            node.chain.reachable = True

        await self._break_node(lose)

    async def _leave(self) -> None:
        if node := self._victim(buyers_too=False):
            self._broken.add(node.id)
            self.gone.add(node.id)
            if self._random.random() < 0.5:
                await node.role.leave()
            await node.crash()
            await self._replace()

    async def _partition(self, *, one_way: bool) -> None:
        transport = self._sim.transport
        share = self._random.uniform(0.1, 0.6)
        side = frozenset(peer for peer in transport.nodes if self._random.random() < share)
        partition = Partition(side, trio.current_time() + self._lasting_s(), one_way)
        transport.partitions.append(partition)
        await trio.sleep_until(partition.until)
        transport.partitions.remove(partition)

    async def _stall(self) -> None:
        await trio.sleep_until(self._sim.contracts.stall(self._lasting_s()))

    async def _reorganise(self) -> None:
        contracts = self._sim.contracts
        before = contracts.snapshot()
        await trio.sleep(self._random.uniform(1, 10))
        contracts.roll_back(before)
        await trio.sleep(2 * contracts.block_s)
