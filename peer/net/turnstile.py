"""Sharing the event loop among peers, so that a flood slows only its sender.

One connection has the turn at a time, until the loop is idle or for a slice. While others wait, each is
charged the time that its tasks really take, and the next turn goes to the address that has had the least
lately. Connections that carry a lease do not queue.
"""

from contextvars import ContextVar

import trio
from trio._core._generated_run import wait_all_tasks_blocked  # trio.testing, its public home, imports pytest

from meshpeer.peer.bell import Bell

SLICE_S = 0.005
MOST_CHARGED_S = 0.02  # a longer step was more likely a pause of ours
SHARE_ONE_IN = 100  # a sender that takes less of our time than this stays at the front
FORGIVEN_S, LONGEST_DEBT_S = 5, 600
REMEMBERED_SOURCES = 10_000
FRAMES_AT_ONCE = 64

_CAUSE: ContextVar["Party"] = ContextVar("cause")


class Party:
    """The far end of one connection."""

    def __init__(self, turnstile: "Turnstile", source: str) -> None:
        self.turnstile, self.source = turnstile, source
        self.favours = 0
        self.was_favoured = False
        self.clear_at = 0.0  # when its debt of time will have run out
        self.queue = trio.lowlevel.ParkingLot()
        self._frames = 0

    def answer_for_this_task(self) -> None:
        """And for those that it starts."""
        _CAUSE.set(self)

    async def take_turn(self) -> None:
        if not self.turnstile.let_in(self):
            await self.queue.park()

    async def pace(self) -> None:
        """For the one task that reads the connection."""
        self._frames += 1
        if not self.favours:
            await self.take_turn()
        elif self._frames % FRAMES_AT_ONCE == 0:
            await trio.lowlevel.checkpoint()


class Turnstile(trio.abc.Instrument):
    def __init__(self) -> None:
        self._holder: Party | None = None
        self._began = self._step_began = 0.0
        self._taken = Bell()
        self._waiting: dict[str, dict[Party, None]] = {}  # by source
        self._clear_at: dict[str, float] = {}

    def let_in(self, party: Party) -> bool:
        """If not, the party is put in the queue."""
        if self._holder is None:
            self._holder, self._began = party, trio.current_time()
            self._taken.ring()
        elif self._holder is not party or trio.current_time() > self._began + SLICE_S:
            self._waiting.setdefault(party.source, {})[party] = None
            return False
        return True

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
        self._holder = self._next(self._began)
        if self._holder:
            self._holder.queue.unpark()

    def _next(self, now: float) -> Party | None:
        def standing(source: str) -> float:
            """What it is about to ask for counts too, which tells a flood apart as it begins."""
            clear_at = max(self._clear_at.get(source, 0), now + FORGIVEN_S)
            return clear_at + len(self._waiting[source]) * SLICE_S * SHARE_ONE_IN

        if len(self._clear_at) > REMEMBERED_SOURCES:
            self._clear_at = dict(sorted(self._clear_at.items(), key=lambda pair: -pair[1])[:1000])
        while self._waiting:
            parties = self._waiting[source := min(self._waiting, key=standing)]
            party = min(parties, key=lambda each: each.clear_at)
            if len(party.queue) <= 1:
                del parties[party]
            if not parties:
                del self._waiting[source]
            if party.queue:  # or its tasks were cancelled
                return party
        return None

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._step_began = trio.current_time()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if (party := task.context.get(_CAUSE)) and party.turnstile is self and not party.favours:
            now = trio.current_time()
            owed_s, latest = min(now - self._step_began, MOST_CHARGED_S) * SHARE_ONE_IN, now + LONGEST_DEBT_S
            party.clear_at = min(max(party.clear_at, now) + owed_s, latest)
            self._clear_at[party.source] = min(max(self._clear_at.get(party.source, 0), now) + owed_s, latest)
