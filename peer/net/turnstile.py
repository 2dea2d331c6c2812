"""Sharing the event loop among peers, so that a flood slows only its sender.

One connection has the turn at a time. It keeps it until the loop is idle, or for a slice, and is charged the
time that went by, which covers whatever work its bytes caused. The next turn goes to the address that has
had the least lately. Connections that carry a lease do not queue.
"""

import trio
from trio.testing import wait_all_tasks_blocked

from meshpeer.peer.bell import Bell

SLICE_S = 0.005
MOST_CHARGED_S = 0.02  # a longer turn was more likely a pause of ours
SHARE_ONE_IN = 100  # a sender that takes less of our time than this stays at the front
FORGIVEN_S, LONGEST_DEBT_S = 10, 600
REMEMBERED_SOURCES = 10_000
FRAMES_AT_ONCE = 64


class Party:
    """The far end of one connection."""

    def __init__(self, turnstile: "Turnstile", source: str) -> None:
        self.source = source
        self.favours = 0
        self.was_favoured = False
        self.clear_at = 0.0  # when its debt of time will have run out
        self.queue = trio.lowlevel.ParkingLot()
        self._turnstile = turnstile
        self._frames = 0

    async def take_turn(self) -> None:
        if not self._turnstile.let_in(self):
            await self.queue.park()

    async def pace(self) -> None:
        """For the one task that reads the connection."""
        self._frames += 1
        if not self.favours:
            await self.take_turn()
        elif self._frames % FRAMES_AT_ONCE == 0:
            await trio.lowlevel.checkpoint()


class Turnstile:
    def __init__(self) -> None:
        self._holder: Party | None = None
        self._began = 0.0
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
            with trio.move_on_at(self._began + SLICE_S):
                await wait_all_tasks_blocked()
            self._pass_on()

    def _pass_on(self) -> None:
        now, last = trio.current_time(), self._holder
        assert last
        took_s = min(now - self._began, MOST_CHARGED_S)

        def charged(clear_at: float) -> float:
            return min(max(clear_at, now) + took_s * SHARE_ONE_IN, now + LONGEST_DEBT_S)

        if len(self._clear_at) > REMEMBERED_SOURCES:
            self._clear_at = dict(sorted(self._clear_at.items(), key=lambda pair: -pair[1])[:1000])
        self._clear_at[last.source] = charged(self._clear_at.get(last.source, 0))
        last.clear_at = charged(last.clear_at)
        self._holder, self._began = self._next(now), now
        if self._holder:
            self._holder.queue.unpark()

    def _next(self, now: float) -> Party | None:
        def standing(source: str) -> float:
            """What it is about to ask for counts too, which tells a flood apart as it begins."""
            return (
                max(self._clear_at.get(source, 0), now + FORGIVEN_S)
                + len(self._waiting[source]) * SLICE_S * SHARE_ONE_IN
            )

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
