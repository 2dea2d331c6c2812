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

_CAUSE: ContextVar["PeerShare"] = ContextVar("cause")


class PeerShare:
    """The far end of one connection."""

    def __init__(self, fair_queue: "FairQueue", source: str) -> None:
        self.fair_queue, self.source = fair_queue, source
        self.favours = 0
        self.had_priority = False
        self.queue = trio.lowlevel.ParkingLot()
        self._frames = 0

    def answer_for_this_task(self) -> None:
        """And for those that it starts."""
        _CAUSE.set(self)

    async def take_turn(self) -> None:
        if not self.fair_queue.await_return(self):
            try:
                await self.queue.park()
            finally:
                self.fair_queue.leave(self)

    async def pace(self) -> None:
        """For the one task that reads the connection."""
        self._frames += 1
        if not self.favours:
            await self.take_turn()
        elif self._frames % FRAMES_AT_ONCE == 0:
            await trio.lowlevel.checkpoint()


class FairQueue(trio.abc.Instrument):
    def __init__(self) -> None:
        self._holder: PeerShare | None = None
        self._began = self._step_began = 0.0
        self._taken = Notifier()
        self._waiting: dict[str, dict[PeerShare, None]] = {}  # by source
        self._used_s: dict[str, float] = {}  # by source, on a clock that stands still while nobody waits
        self._level_s = 0.0

    def await_return(self, peer_share: PeerShare) -> bool:
        """If not, the party is put in the queue."""
        if self._holder is None:
            self._holder, self._began = peer_share, trio.current_time()
            self._taken.notify_all()
        elif self._holder is not peer_share or trio.current_time() > self._began + SLICE_S:
            self._waiting.setdefault(peer_share.source, {})[peer_share] = None
            return False
        return True

    def leave(self, peer_share: PeerShare) -> None:
        """Unless another of its tasks still waits. Those of a flood are mostly cancelled, never let in."""
        if not peer_share.queue and (parties := self._waiting.get(peer_share.source)):
            parties.pop(peer_share, None)
            if not parties:
                del self._waiting[peer_share.source]

    async def run(self) -> None:
        while True:
            await self._taken.until(lambda: self._holder)
            await self._see_turn_out()
            if self._holder:
                trio.lowlevel.add_instrument(self)
                try:
                    while self._holder:
                        await self._see_turn_out()
                finally:
                    trio.lowlevel.remove_instrument(self)

    async def _see_turn_out(self) -> None:
        with trio.move_on_at(self._began + SLICE_S):
            await wait_all_tasks_blocked()
        self._began = trio.current_time()
        self._holder = self._next()
        if self._holder:
            self._holder.queue.unpark()

    def _standing(self, source: str) -> float:
        return max(self._used_s.get(source, -HEAD_START_S), self._level_s - HEAD_START_S)

    def _next(self) -> PeerShare | None:
        if len(self._used_s) > REMEMBERED_SOURCES:
            self._used_s = dict(sorted(self._used_s.items(), key=lambda pair: -pair[1])[:1000])
        while self._waiting:
            source = min(self._waiting, key=lambda each: (self._standing(each), len(self._waiting[each])))
            parties = self._waiting[source]
            del parties[peer_share := next(iter(parties))]
            if len(peer_share.queue) > 1:
                parties[peer_share] = None
            if not parties:
                del self._waiting[source]
            if peer_share.queue:  # or its tasks were cancelled
                self._level_s = max(self._level_s, self._standing(source))
                return peer_share
        return None

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._step_began = time.thread_time()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if (
            (peer_share := task.context.get(_CAUSE))
            and peer_share.fair_queue is self
            and not peer_share.favours
        ):
            took_s = min(time.thread_time() - self._step_began, MOST_CHARGED_S)
            surcharge = min(1 + len(self._waiting.get(peer_share.source, ())), MOST_SURCHARGE)
            self._used_s[peer_share.source] = self._standing(peer_share.source) + took_s * surcharge
