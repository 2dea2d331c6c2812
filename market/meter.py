"""The meter that measures a lease's billed time, and decides when its job is frozen.

A job is frozen when the buyer's credit or budget is used up. All times are in milliseconds, on the provider's
monotonic clock.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

from meshpeer.protocol import limits

Action = Literal["freeze", "thaw", "timeout", "abandon"]

FREE_HOLDS = 3  # In total, a lease may be frozen for this many holds, plus the time that it was billed.


def hold_ms(least_ms: int, billed_ms: int) -> int:
    """Return how long a host keeps a frozen job. A job that has run for longer is kept for longer."""
    return max(least_ms, min(billed_ms // 10, limits.PAUSE_MS))


@dataclass(frozen=True)
class Meter:
    limit_ms: int  # the most that the award pays for
    timeout_ms: int
    credit_ms: int  # how far work may run ahead of payment
    hold_ms: int  # the shortest time for which a frozen job is kept
    since_ms: int  # when the state last changed
    state: Literal["running", "frozen", "stopped"] = "running"
    banked_ms: int = 0  # the time billed before `since_ms`
    paid_ms: int = 0
    frozen_ms: int = 0  # the time spent frozen before `since_ms`
    paused: bool = False  # whether the buyer has paused the job

    @property
    def _ceiling_ms(self) -> int:
        """The billed time at which the job must stop running, unless the buyer pays more."""
        return min(self.limit_ms, self.paid_ms + self.credit_ms)

    def billed_ms(self, now_ms: int) -> int:
        if self.state != "running":
            return self.banked_ms
        return min(self.banked_ms + max(now_ms - self.since_ms, 0), self._ceiling_ms)

    def paid(self, billed_ms: int) -> Self:
        return replace(self, paid_ms=max(self.paid_ms, billed_ms))

    def to(self, state: Literal["running", "frozen", "stopped"], now_ms: int) -> Self:
        frozen_ms = self.frozen_ms + (now_ms - self.since_ms if self.state == "frozen" else 0)
        return replace(
            self, state=state, since_ms=now_ms, banked_ms=self.billed_ms(now_ms), frozen_ms=frozen_ms
        )

    def next_action(self) -> tuple[int, Action] | None:
        """Return when the host must act next and what it must do, unless the buyer sends something first."""
        if self.state == "stopped":
            return None
        if self.state == "running":
            if self.paused:
                return self.since_ms, "freeze"
            action: Action = "timeout" if self._ceiling_ms == self.timeout_ms else "freeze"
            return self.since_ms + self._ceiling_ms - self.banked_ms, action
        if self.banked_ms == self.timeout_ms:
            return self.since_ms, "timeout"
        if self.banked_ms < self._ceiling_ms and not self.paused:
            return self.since_ms, "thaw"
        # Limit the total frozen time. Otherwise a buyer could keep the GPUs for ever, by running for a
        # moment between holds.
        unused_ms = FREE_HOLDS * self.hold_ms + self.banked_ms - self.frozen_ms
        return self.since_ms + min(hold_ms(self.hold_ms, self.banked_ms), unused_ms), "abandon"
