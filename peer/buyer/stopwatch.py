"""The buyer's own clock for a lease. It never pays for more time than this has seen."""

import math

import trio

from meshpeer.peer.world import Clock
from meshpeer.protocol import limits
from meshpeer.protocol.errors import PeerFault

# An honest receipt can be ahead of us by the jitter of the network and the drift of two crystals.
JITTER_S, DRIFT = 2.0, 0.001


class Stopwatch:
    def __init__(self, clock: Clock, started_ms: int) -> None:
        self._clock = clock
        self._started_ms = started_ms
        self._made_at = trio.current_time()
        self._stopped_after_s = math.inf

    @property
    def _seen_s(self) -> float:
        """The calendar goes on through a laptop's sleep or our restart, and the steady clock does not."""
        return max(trio.current_time() - self._made_at, (self._clock.now_ms() - self._started_ms - 1) / 1000)

    def stop(self) -> None:
        self._stopped_after_s = min(self._stopped_after_s, self._seen_s)

    async def see_pass(self, billed_ms: int) -> None:
        billed_s, seen_s = billed_ms / 1000, self._seen_s
        if billed_s > self._stopped_after_s * (1 + DRIFT) + limits.STOP_GRACE_S:
            raise PeerFault("a receipt for time after the job was told to stop")
        if billed_s > seen_s * (1 + DRIFT) + JITTER_S:
            raise PeerFault(f"a receipt for {billed_s:.1f} s, after {seen_s:.1f} s")
        if billed_s > seen_s:
            await trio.sleep(billed_s - seen_s)
