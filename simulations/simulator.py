"""The shipped provider and buyer, on fakes and a virtual clock. One seed gives one trace."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import trio

from meshpeer.gpu.proof.plan import simulated_claim
from meshpeer.ledger.database import Database
from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.buyer.preferences import Preferences
from meshpeer.peer.buyer.wallet import Wallet
from meshpeer.peer.node import find_gpus
from meshpeer.peer.provider.policy import Policy
from meshpeer.peer.provider.premises import Premises
from meshpeer.peer.provider.provider import Provider
from meshpeer.peer.provider.stock import Stock
from meshpeer.peer.provider.till import Till
from meshpeer.peer.world import World
from meshpeer.protocol.codec import digest
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.messages import decode
from meshpeer.protocol.money import USDC
from meshpeer.protocol.records import Contact, Machine
from meshpeer.protocol.signed import DEVNET, Mesh, Token
from meshpeer.simulations.fakes.chain import SimChain
from meshpeer.simulations.fakes.clock import SimClock, run_virtually
from meshpeer.simulations.fakes.contracts import SimContracts
from meshpeer.simulations.fakes.files import SimFiles
from meshpeer.simulations.fakes.network import Ether, SimNetwork
from meshpeer.simulations.fakes.provers import SimCards
from meshpeer.simulations.fakes.runtime import SimRuntime

Role = TypeVar("Role", Agent, Provider)

TOKEN = Token(chain_id=31337, address="0x" + "05dc" * 10, name="Devnet USDC", version="2")
MESH = Mesh(name=DEVNET, token=TOKEN)


async def _compute(work: Callable[[], Any]) -> Any:
    return work()


class SimDatabase(Database):
    def __init__(self) -> None:
        super().__init__(":memory:")

    def crash(self) -> None:
        self._db.rollback()


class SimNode(Generic[Role]):
    """A machine. Its keys and its disk outlive a crash."""

    role: Role
    _down: trio.Event
    _nursery: trio.Nursery

    def __init__(
        self, sim: "Simulation", boot: Callable[["SimNode[Role]", World, trio.Nursery], Role]
    ) -> None:
        self.clock = SimClock(f"{sim.seed}/{len(sim.ids)}")
        self.identity = Identity(self.clock.random(32))
        self.id = self.identity.id
        self.wallet, self.authorizer = EvmKey(self.clock.random(32)), EvmKey(self.clock.random(32))
        self.chain = SimChain(sim.contracts, self.authorizer.address)
        self.files, self.db = SimFiles(), SimDatabase()
        self.runtime, self.cards = SimRuntime(self.files), SimCards()
        self._sim = sim
        self._boot: Callable[[SimNode[Role], World, trio.Nursery], Role] = boot
        sim.ids.append(self.id)

    async def start(self) -> "SimNode[Role]":
        await self._sim.nursery.start(self._live)
        return self

    async def _live(self, task_status: trio.TaskStatus[None]) -> None:
        self._down = trio.Event()
        async with trio.open_nursery() as self._nursery:
            self.network = SimNetwork(self._sim.ether, self.id, self._nursery)
            world = World(
                MESH, self.identity, self.clock, self.network, self.files, self.db, Path("/node"), _compute
            )
            self.role = self._boot(self, world, self._nursery)
            task_status.started()
            await trio.sleep_forever()
        self._down.set()

    async def crash(self) -> None:
        self.network.disconnect()
        self.db.crash()
        self._nursery.cancel_scope.cancel()
        await self._down.wait()
        self.db.crash()


class Simulation:
    def __init__(self, seed: int, nursery: trio.Nursery) -> None:
        self.seed = seed
        self.nursery = nursery
        self.ether = Ether()
        self.contracts = SimContracts(TOKEN)
        self.ids: list[str] = []
        self.buyers: list[SimNode[Agent]] = []
        self.providers: list[SimNode[Provider]] = []
        self.trace: list[str] = []
        self.ether.wire = self.carry

    def carry(self, sender: str, receiver: str, frame: bytes) -> Sequence[bytes]:
        route = f"{self.ids.index(sender)}>{self.ids.index(receiver)}"
        self.trace.append(
            f"{trio.current_time():.6f} {route} {type(decode(frame)).__name__} {digest(frame).hex()}"
        )
        return [frame]

    @property
    def trace_hash(self) -> str:
        return digest("\n".join(self.trace + self.contracts.transactions).encode()).hex()

    def _first_contacts(self) -> list[Contact]:
        return [Contact(node.id, ()) for node in self.providers[:1]]

    def add_buyer(self, money: int = 1000 * USDC, preferences: Preferences | None = None) -> SimNode[Agent]:
        """Providers allow the buyers that were added before they start."""

        def boot(node: SimNode[Agent], world: World, nursery: trio.Nursery) -> Agent:
            wallet = Wallet(TOKEN, node.chain, node.wallet.address, node.authorizer, node.wallet)
            return Agent(world, wallet, preferences or Preferences(), self._first_contacts(), nursery)

        self.buyers.append(node := SimNode(self, boot))
        self.contracts.balances[node.wallet.address] += money
        return node

    def add_provider(self, gpus: str, policy: Policy) -> SimNode[Provider]:
        def boot(node: SimNode[Provider], world: World, nursery: trio.Nursery) -> Provider:
            listed = {buyer.id for buyer in self.buyers if node.runtime.name == "process"}
            own = replace(policy, payout=node.wallet.address, allow=policy.allow | listed)
            cards, ledger, hot = find_gpus(gpus), Ledger(world.db, MESH), node.authorizer.address
            till = Till(ledger, node.chain, node.clock, TOKEN, hot, own)
            stock = Stock(
                cards.devices, own.pricing, {g.kind: simulated_claim(g.kind) for g in cards.devices}
            )
            premises = Premises(world, own, ledger, stock, cards, node.cards.open, node.runtime, till)
            provider = Provider(
                premises, Machine(cpus=64, ram_bytes=2**39, disk_bytes=2**42), self._first_contacts()
            )
            nursery.start_soon(provider.run)
            return provider

        self.providers.append(node := SimNode(self, boot))
        return node

    async def start(self) -> None:
        for provider in self.providers:
            await provider.start()
        await trio.sleep(1)
        for buyer in self.buyers:
            await buyer.start()
        await trio.sleep(1)


def simulate(seed: int, scenario: Callable[[Simulation], Awaitable[None]]) -> Simulation:
    async def main() -> Simulation:
        async with trio.open_nursery() as nursery:
            await scenario(sim := Simulation(seed, nursery))
            nursery.cancel_scope.cancel()
        return sim

    return run_virtually(seed, main)
