"""Another market beside the mesh, and what each strategy for dealing with it earns a host."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import trio

from meshpeer.market.outside import OutsidePrice
from meshpeer.market.subletting import SubletTerms
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.node.adapters import find_gpus
from meshpeer.peer.provider.provider import Provider
from meshpeer.protocol.money import rent
from meshpeer.simulations.checks import Checks
from meshpeer.simulations.scenario import Outside
from meshpeer.simulations.simulator import SimNode

STRATEGIES = "fixed price", "following", "subletting"
PRICED_EVERY_S = 60


class OtherMarket:
    def __init__(self, outside: Outside, gpus: str, checks: Checks) -> None:
        self._outside = outside
        self._checks = checks
        self._gpus = find_gpus(gpus).devices
        self._strategies: dict[str, str] = {}
        self._earned: Counter[str] = Counter()

    def _price(self) -> int:
        """Return the current price, which follows a sine wave in steps."""
        low, high = self._outside.price
        now_s = trio.current_time() // PRICED_EVERY_S * PRICED_EVERY_S
        return round(low + (high - low) * (1 + math.sin(math.tau * 1000 * now_s / self._outside.period)) / 2)

    def _prices(self) -> list[OutsidePrice]:
        return [OutsidePrice(market="other", gpu=self._gpus[0].kind, count=1, price=self._price())]

    def policy(self, number: int, policy: Policy) -> Policy:
        """Return the policy of the host with this number. Hosts get the strategies in turn."""
        outside = self._outside
        strategy = STRATEGIES[number % len(STRATEGIES)]
        pricing = replace(policy.pricing, floor=outside.floor)
        if strategy == "following":
            pricing = replace(pricing, follow_percent=outside.follow_percent)
        terms = SubletTerms(("start",), ("stop",), None, outside.earns_percent, outside.idle, outside.term)
        return replace(policy, pricing=pricing, sublet=terms if strategy == "subletting" else None)

    def join(self, number: int, node: SimNode[Provider]) -> None:
        self._strategies[node.id] = STRATEGIES[number % len(STRATEGIES)]
        node.outside = self._prices, partial(self._run_command, node)

    async def _run_command(self, node: SimNode[Provider], command: Sequence[str], gpu: str) -> None:
        """Simulate a host's command that starts or stops subletting a GPU.

        A start takes effect at once and a stop only at its end, which is the worst case for a crash.
        """
        if command[0] == "start" and node.up:
            self._checks.sublet(node, gpu)
        await trio.sleep(self._outside.switch / 1000)
        if command[0] == "stop" and node.up:
            self._checks.sublets.pop((node.id, gpu), None)

    async def pay(self) -> None:
        """Pay hosts each second for their sublet GPUs, except for the time that switching takes."""
        while True:
            await trio.sleep(1)
            income = rent(self._price() * self._outside.earns_percent // 100, 1000)
            for (host, _), since in self._checks.sublets.items():
                if trio.current_time() - since > 2 * self._outside.switch / 1000:
                    self._earned[host] += income

    def incomes(self, hosts: Sequence[SimNode[Provider]], hours: float) -> dict[str, int]:
        """Return each strategy's income for one GPU-hour. Idle hours count too."""
        totals: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for node in hosts:
            paid = node.db.one("SELECT coalesce(sum(paid), 0) FROM leases")[0]
            totals[self._strategies[node.id]] += paid + self._earned[node.id]
            counts[self._strategies[node.id]] += len(self._gpus)
        return {
            strategy: round(totals[strategy] / counts[strategy] / hours)
            for strategy in STRATEGIES
            if counts[strategy]
        }
