"""Sharing the event loop among peers, so that a flood slows only its sender.

One connection has the turn at a time, until the loop is idle or for a slice. While others wait, each is
charged the processor time that its tasks really take, and addresses are served by start-time fair queueing.
Connections that carry a lease do not queue.
"""

import time
from contextvars import ContextVar

import trio
from trio._core._generated_run import wait_all_tasks_blocked  # trio.testing, its public home, imports pytest

from meshpeer.peer.concurrency import Notifier

SLICE_S = 0.005
MOST_CHARGED_S = 0.01  # a longer step was more likely a garbage collection
HEAD_START_S = 0.02  # for an address that has been quiet: enough for a handshake and a request
MOST_SURCHARGE = 8  # on an address with many connections waiting
REMEMBERED_SOURCES = 10_000
FRAMES_AT_ONCE = 64

_CHARGED_TO: ContextVar["PeerShare"] = ContextVar("charged_to")


class PeerShare:
    """One connection's share of the event loop."""

    def __init__(self, fair_queue: "FairQueue", source: str) -> None:
        self.fair_queue = fair_queue
        self.source = source
        self.priority_uses = 0  # its priority streams, and the relayed connections that it carries
        self.had_priority = False
        self.queue = trio.lowlevel.ParkingLot()
        self._frames = 0

    def charge_current_task(self) -> None:
        """Charge this share for the time of the current task, and of the tasks that it starts."""
        _CHARGED_TO.set(self)

    async def take_turn(self) -> None:
        if not self.fair_queue.take_turn_or_queue(self):
            try:
                await self.queue.park()
            finally:
                self.fair_queue.leave(self)

    async def pace(self) -> None:
        """Wait for a turn. A connection with priority only yields now and then.

        Only the task that reads the connection calls this.
        """
        self._frames += 1
        if not self.priority_uses:
            await self.take_turn()
        elif self._frames % FRAMES_AT_ONCE == 0:
            await trio.lowlevel.checkpoint()


class FairQueue(trio.abc.Instrument):
    def __init__(self) -> None:
        self._holder: PeerShare | None = None
        self._turn_began = self._step_began = 0.0
        self._taken = Notifier()
        self._waiting: dict[str, dict[PeerShare, None]] = {}  # by source
        self._used_s: dict[str, float] = {}  # by source, on a clock that stands still while nobody waits
        self._virtual_now_s = 0.0

    def take_turn_or_queue(self, peer_share: PeerShare) -> bool:
        """Give a share the turn if it can have it now, and return True. Otherwise put it in the queue."""
        if self._holder is None:
            self._holder = peer_share
            self._turn_began = trio.current_time()
            self._taken.notify_all()
        elif self._holder is not peer_share or trio.current_time() > self._turn_began + SLICE_S:
            self._waiting.setdefault(peer_share.source, {})[peer_share] = None
            return False
        return True

    def leave(self, peer_share: PeerShare) -> None:
        """Take a share out of the queue, unless another of its tasks still waits.

        This keeps the queue short in a flood, whose tasks are mostly cancelled before they get a turn.
        """
        if peer_share.queue:
            return
        if shares := self._waiting.get(peer_share.source):
            shares.pop(peer_share, None)
            if not shares:
                del self._waiting[peer_share.source]

    async def run(self) -> None:
        while True:
            await self._taken.until(lambda: self._holder)
            await self._finish_turn()
            if self._holder:
                trio.lowlevel.add_instrument(self)
                try:
                    while self._holder:
                        await self._finish_turn()
                finally:
                    trio.lowlevel.remove_instrument(self)

    async def _finish_turn(self) -> None:
        """Wait until the loop is idle or the slice is over, and pass the turn on."""
        with trio.move_on_at(self._turn_began + SLICE_S):
            await wait_all_tasks_blocked()
        self._turn_began = trio.current_time()
        self._holder = self._next()
        if self._holder:
            self._holder.queue.unpark()

    def _virtual_time(self, source: str) -> float:
        """How much time a source counts as having used. The source with the least goes next."""
        return max(self._used_s.get(source, -HEAD_START_S), self._virtual_now_s - HEAD_START_S)

    def _next(self) -> PeerShare | None:
        if len(self._used_s) > REMEMBERED_SOURCES:
            self._used_s = dict(sorted(self._used_s.items(), key=lambda pair: -pair[1])[:1000])
        while self._waiting:
            source = min(self._waiting, key=lambda each: (self._virtual_time(each), len(self._waiting[each])))
            shares = self._waiting[source]
            peer_share = next(iter(shares))
            del shares[peer_share]
            if len(peer_share.queue) > 1:
                shares[peer_share] = None
            if not shares:
                del self._waiting[source]
            if peer_share.queue:  # it is empty if its tasks were cancelled
                self._virtual_now_s = max(self._virtual_now_s, self._virtual_time(source))
                return peer_share
        return None

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._step_began = time.thread_time()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        peer_share = task.context.get(_CHARGED_TO)
        if peer_share and peer_share.fair_queue is self and not peer_share.priority_uses:
            took_s = min(time.thread_time() - self._step_began, MOST_CHARGED_S)
            surcharge = min(1 + len(self._waiting.get(peer_share.source, ())), MOST_SURCHARGE)
            self._used_s[peer_share.source] = self._virtual_time(peer_share.source) + took_s * surcharge
