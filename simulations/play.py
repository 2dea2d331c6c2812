"""Playing a scenario out: cast it, let faults strike, heal them, and demand that everything ends."""

import gc
import logging
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

import trio

from meshpeer.market.pricing import PriceList
from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.concurrency import together
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.config.preferences import Preferences
from meshpeer.peer.node.adapters import first_cause
from meshpeer.peer.provider.provider import Provider
from meshpeer.protocol import limits
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.messages import tag_of
from meshpeer.protocol.money import USDC
from meshpeer.simulations import cheats
from meshpeer.simulations.checks import SIGNED, Checks, Violation
from meshpeer.simulations.faults import FaultInjector
from meshpeer.simulations.other_market import OtherMarket
from meshpeer.simulations.results import Results, Sample, gather, sample
from meshpeer.simulations.scenario import Scenario
from meshpeer.simulations.simulator import SimNode, Simulation, simulate
from meshpeer.simulations.workload import User, ask

WITHDRAW_DELAY_S = 900  # the least, so that withdrawals finish soon
JOINING_EVERY_S = 0.002
PATIENCE_S = 3600
SAMPLES = 200


class Play:
    def __init__(self, scenario: Scenario, sim: Simulation) -> None:
        self.cheats: dict[str, str] = {}
        self.checks = Checks(sim, self.cheats)
        self.samples: list[Sample] = []
        self.sent: Counter[str] = Counter()
        self.kinds: Counter[str] = Counter()
        self._scenario = scenario
        self._sim = sim
        self._random = Random(sim.seed)
        self._manglers: dict[str, cheats.Mangler] = {}
        self._other = scenario.outside and OtherMarket(scenario.outside, scenario.providers.gpus, self.checks)
        network = scenario.network
        sim.transport.wire = self._carry
        sim.transport.latency_s, sim.transport.far_s = network.near / 1000, network.far / 1000

    def _carry(self, sender: str, receiver: str, frame: bytes) -> Sequence[bytes]:
        self._sim.carry(sender, receiver, frame)
        self.sent[sender] += 1
        kind = tag_of(frame)
        if sender not in self.cheats:
            self.kinds[kind] += 1
        if kind in SIGNED:
            self.checks.sent(sender, frame)
        return self._manglers[sender](frame) if sender in self._manglers else [frame]

    def _place(self, node: SimNode[Any]) -> None:
        self._sim.transport.regions[node.id] = self._random.randrange(self._scenario.network.regions)
        skew_ms = self._scenario.faults.clock_skew or 0
        node.clock.skew_ms = self._random.randint(-skew_ms, skew_ms)
        self.checks.watch(node)

    def _add_buyer(self, cheat: str | None = None) -> SimNode[Agent]:
        node = self._sim.add_buyer(10**6 * USDC, Preferences(new_host_limit=10**6 * USDC))
        self._place(node)
        if cheat:
            self.cheats[node.id], self._manglers[node.id] = cheat, cheats.corrupt_buyer(cheat)
        return node

    def _add_provider(self, cheat: str | None) -> SimNode[Provider]:
        providers, private = self._scenario.providers, self._random.random() < 0.2
        allow = frozenset(buyer.id for buyer in self._buyers if private)
        pricing = PriceList(self._random.randint(*providers.price))
        policy, number = (
            Policy(pricing, allow=allow, withdraw_delay_s=WITHDRAW_DELAY_S),
            len(self._sim.providers),
        )
        node = self._sim.add_provider(
            providers.gpus, self._other.policy(number, policy) if self._other else policy
        )
        if self._other:
            self._other.join(number, node)
        node.runtime.name = "process" if private else "container"
        self._place(node)
        if cheat:
            self.cheats[node.id] = cheat
            if mangler := cheats.corrupt_provider(node, cheat, self._random):
                self._manglers[node.id] = mangler
        return node

    async def _replace_provider(self) -> None:
        shares = self._scenario.dishonest.shares
        (cheat,) = self._random.choices([*shares, None], [*shares.values(), 1 - sum(shares.values())])
        node = self._add_provider(cheat)
        self._sim.contacts = [other for other in self._sim.providers if other.up][:3]
        await node.start()

    async def _cast(self) -> list[SimNode[Agent]]:
        scenario, dishonest, count = self._scenario, self._scenario.dishonest, self._scenario.providers.count
        self._buyers = [self._add_buyer() for _ in range(scenario.jobs.buyers)]
        pests = [
            self._add_buyer(kind)
            for kind in ("non_payers", "squatters")
            for _ in range(getattr(dishonest, kind))
        ]
        roles: list[str | None] = [
            kind for kind, share in dishonest.shares.items() for _ in range(round(share * count))
        ]
        roles = [*roles, *[None] * count][:count]
        self._random.shuffle(roles)
        for role in roles:
            await self._add_provider(role).start()
            self._sim.contacts = self._sim.providers[:3]
            await trio.sleep(JOINING_EVERY_S)
        await trio.sleep(2)
        for buyer in self._sim.buyers:
            await buyer.start()
        await trio.sleep(3 + count / limits.RECORDS_IN_PAGE * 0.15)  # for them to pull the records
        return pests

    async def run(self) -> Results:
        scenario, sim, random = self._scenario, self._sim, self._random
        pests = await self._cast()
        users = [
            User(scenario, self._buyers[n % len(self._buyers)], n, random) for n in range(scenario.jobs.count)
        ]
        fault_injector = FaultInjector(sim, scenario.faults, random, self._buyers, self._replace_provider)
        longest_s, began = scenario.jobs.length[1] / 1000, trio.current_time()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_watch)
            if self._other:
                nursery.start_soon(self._other.pay)
            for pest in pests:
                pest.nursery.start_soon(cheats.keep_submitting, pest)
            nursery.start_soon(cheats.flood, sim, scenario.dishonest.fake_records, Random(random.random()))
            async with trio.open_nursery() as working:
                for user in users:
                    working.start_soon(user.run)
                faults = partial(fault_injector.run, scenario.span_s + longest_s / 2)
                await together([faults, partial(trio.sleep, scenario.span_s)])
                for pest in pests:
                    await pest.crash()
                # Enough for every job to queue behind all of the others, and then to use all of its retries.
                backlog_s = scenario.span_s * scenario.jobs.load * 4 + longest_s * (scenario.jobs.retries + 2)
                working.cancel_scope.relative_deadline = PATIENCE_S + backlog_s
            nursery.cancel_scope.cancel()
        for user in users:
            self.checks.require(user.ended, "jobs end", f"job {user.id} never ended")
        hours, done = (trio.current_time() - began) / 3600, [user for user in users if user.ended]
        await self._close(done, fault_injector.gone)
        results = gather(
            sim, self.checks, users, self.cheats, self.samples, self.sent, self.kinds, fault_injector.struck
        )
        results.incomes = self._other.incomes(sim.providers, hours) if self._other else {}
        return results

    async def _keep_watch(self) -> None:
        every_s = max(self._scenario.span_s / SAMPLES, 5)
        while True:
            await trio.sleep(every_s)
            self.checks.sweep()
            self.samples.append(sample(self._sim, self.cheats))

    async def _close(self, users: list[User], gone: set[str]) -> None:
        checks, sim = self.checks, self._sim
        hosts = [node for node in sim.providers if node.id not in gone and node.id not in self.cheats]

        def unsettled() -> list[tuple[SimNode[Agent], bytes]]:
            accounts = ((node, a) for node in self._buyers for a in node.role.ledger.accounts.values())
            return [
                (node, a.id)
                for node, a in accounts
                if a.free or (a.state == "open" and (a.balance or a.deposit))
            ]

        def on_its_way() -> bool:
            sim.contracts.mine()
            known = (a for node in self._buyers for a in node.role.ledger.accounts.values())
            unseen = (a for a in known if a.balance != sim.contracts.channels.get(a.id, a).balance)
            return bool(sim.contracts.waiting) or any(a.state != "closed" for a in unseen)

        async def close(channel: bytes, agent: Agent) -> None:
            assert agent.refunds
            await agent.refunds.close(channel)

        await together([partial(ask, node, partial(close, channel)) for node, channel in unsettled()])
        with trio.move_on_after(PATIENCE_S):
            while unsettled() or on_its_way() or any(node.role.inventory.holders for node in hosts):
                await trio.sleep(10)
        checks.require(not unsettled(), "deposits return", f"{len(unsettled())} channels never closed")

        async def claim(node: SimNode[Provider]) -> None:
            with suppress(MeshError):
                if (channels := node.role.channels) and node.role.ledger.accounts:
                    await channels.settlement.claim()

        await together([partial(claim, node) for node in hosts])
        costs: Counter[str] = Counter()
        for user in users:
            user.judge(job := user.view(), checks)
            costs[user.node.id] += job.cost
        for buyer in self._buyers:
            checks.close_buyer(buyer, costs[buyer.id])
        checks.close_providers(hosts)
        checks.sweep()


class _Errors(logging.Handler):
    """A node survives a bug in one job or lease, and logs it."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.caught: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self.caught.append(record.exc_info[1])


def _crash(error: BaseException) -> Violation:
    cause = first_cause(error)
    where = traceback.extract_tb(cause.__traceback__)[-1]
    return Violation(
        -1, "no crash", f"{cause!r:.200} in {where.name}, {where.filename.rpartition('/')[2]}:{where.lineno}"
    )


def play(scenario: Scenario, seed: int) -> Results:
    results = Results(seed=seed, jobs_submitted=scenario.jobs.count)
    errors, logger = _Errors(), logging.getLogger("meshpeer")

    async def run(sim: Simulation) -> None:
        nonlocal results
        results = await Play(scenario, sim).run()

    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 100, 100)  # or it would walk every node again and again
    logger.addHandler(errors)
    try:
        simulate(seed, run)
    except Exception as error:
        errors.caught.append(error)
    finally:
        logger.removeHandler(errors)
        gc.set_threshold(*thresholds)
    results.violations += map(_crash, errors.caught)
    return results
