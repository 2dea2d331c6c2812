"""A lease's clock. It runs, is frozen when the buyer's credit is used up, and stops.

Times are milliseconds on the provider's monotonic clock.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

Action = Literal["freeze", "thaw", "limit", "abandon"]


@dataclass(frozen=True)
class Meter:
    limit_ms: int  # the most that the award pays for
    credit_ms: int  # how far work may run ahead of payment
    hold_ms: int  # how long a frozen job is kept
    since_ms: int  # when the state last changed
    state: Literal["running", "frozen", "stopped"] = "running"
    banked_ms: int = 0
    paid_ms: int = 0

    @property
    def _ceiling_ms(self) -> int:
        return min(self.limit_ms, self.paid_ms + self.credit_ms)

    def billed_ms(self, now_ms: int) -> int:
        if self.state != "running":
            return self.banked_ms
        return min(self.banked_ms + max(now_ms - self.since_ms, 0), self._ceiling_ms)

    def paid(self, billed_ms: int) -> Self:
        return replace(self, paid_ms=max(self.paid_ms, billed_ms))

    def to(self, state: Literal["running", "frozen", "stopped"], now_ms: int) -> Self:
        return replace(self, state=state, since_ms=now_ms, banked_ms=self.billed_ms(now_ms))

    def next_action(self) -> tuple[int, Action] | None:
        """What the host must do, and when, unless a payment comes first."""
        if self.state == "stopped":
            return None
        if self.state == "running":
            action: Action = "limit" if self._ceiling_ms == self.limit_ms else "freeze"
            return self.since_ms + self._ceiling_ms - self.banked_ms, action
        if self.banked_ms < self._ceiling_ms:
            return self.since_ms, "thaw"
        return self.since_ms + self.hold_ms, "abandon"
