"""The ends that an operator plans: a downtime for the whole host, and a longest time for one lease."""

import math
from collections.abc import Callable

import trio

from meshpeer.market.downtime import SHORTEST_LEASE_MS, time_left_ms
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.interfaces.clock import Clock, monotonic_ms
from meshpeer.peer.provider.inventory import GpuInventory
from meshpeer.peer.provider.running_lease import RunningLease
from meshpeer.protocol.records import Downtime

LOOK_AGAIN_S = 60  # the system clock may be changed meanwhile
FOR_MAINTENANCE = "it stopped for the maintenance that it had announced"
AT_LONGEST_LEASE = "the lease reached the longest time that it allows"


class Schedule:
    def __init__(self, clock: Clock, policy: Policy, inventory: GpuInventory) -> None:
        self.downtime: Downtime | None = None
        self._clock = clock
        self._policy = policy
        self._inventory = inventory

    def announce(self, downtime: Downtime | None) -> None:
        self.downtime = downtime
        self._inventory.changed.notify_all()

    @property
    def left_ms(self) -> int | None:
        return time_left_ms(self.downtime, self._clock.now_ms())

    @property
    def is_closed(self) -> bool:
        return self.left_ms is not None and self.left_ms < SHORTEST_LEASE_MS

    def _plan_end(self, lease: RunningLease) -> int | None:
        """Stop the lease if its time is up. Returns the time that it has left, if that is limited."""
        ends = {FOR_MAINTENANCE: self.left_ms}
        if (lasts_ms := lease.terms.bid.longest_ms) is not None:
            ends[AT_LONGEST_LEASE] = max(lasts_ms - lease.billed_ms, 0)
        known = [(left_ms, why) for why, left_ms in ends.items() if left_ms is not None]
        left_ms, why = min(known, default=(None, None))
        lease.planned_end_ms = None if left_ms is None else monotonic_ms() + left_ms
        if left_ms == 0:
            lease.stop("host_stopped", why)
        return left_ms

    async def run(self, running: Callable[[], list[RunningLease]]) -> None:
        inventory = self._inventory
        while True:
            inventory.withdraw("maintenance", self.is_closed)
            # A job with no agent cannot move, and was sold only if its time fitted.
            leases = [lease for lease in running() if lease.terms.scheme.has_agent]
            waits_ms = [left_ms for lease in leases if (left_ms := self._plan_end(lease))]
            if self.is_closed and self.downtime and self.downtime.ends_ms:
                waits_ms.append(max(self.downtime.ends_ms - self._clock.now_ms(), 1))
            if self.left_ms is not None or inventory.holders:
                waits_ms.append(1000 * LOOK_AGAIN_S)
            with trio.move_on_after(min(waits_ms, default=math.inf) / 1000):
                await inventory.changed.wait()
