"""What a host's record with this buyer says about its next lease. Others' reports would be free to forge.

A host starts with the standing of newcomers as this buyer has found them. So a new identity is worth no more
than the last few were, and never as much as a host with a clean record.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

from meshpeer.protocol.money import HOUR_MS

# How many failures each counts as.
Fault = Literal["stopped", "lost", "breach", "fraud"]
BLAME: dict[Fault, float] = {"stopped": 0.5, "lost": 1, "breach": 3, "fraud": 8}

HALF_LIFE_MS = 7 * 86_400_000  # of blame
PRIOR = 2  # leases' worth of belief in a newcomer
MOST_CREDIT = 20  # or a long record could hide a host that has gone bad


@dataclass(frozen=True)
class Standing:
    finished: int = 0
    failed: int = 0
    billed_ms: int = 0
    blame: float = 0
    blamed_ms: int = 0

    def _blame_at(self, now_ms: int) -> float:
        return self.blame and self.blame * 0.5 ** (max(now_ms - self.blamed_ms, 0) / HALF_LIFE_MS)

    def after(self, fault: Fault | None, now_ms: int, billed_ms: int = 0) -> Self:
        worked = replace(self, billed_ms=self.billed_ms + billed_ms)
        if fault is None:
            return replace(worked, finished=self.finished + 1)
        # What a liar billed for says nothing in its favour.
        kept = worked if fault in ("stopped", "lost") else self
        return replace(
            kept, failed=self.failed + 1, blame=self._blame_at(now_ms) + BLAME[fault], blamed_ms=now_ms
        )

    def reliability(self, newcomer_odds: float, now_ms: int) -> float:
        """The chance that a lease ends well. An hour of paid work counts as much as a finished job."""
        credit = self.finished + self.billed_ms / HOUR_MS
        good = PRIOR + credit
        bad = PRIOR * newcomer_odds + self._blame_at(now_ms) * max(credit / MOST_CREDIT, 1) ** 0.5
        return float(good / (good + bad))


def newcomer_odds(first_finished: int, first_failed: int) -> float:
    """Against a first lease ending well. With no experience, 1 to 80."""
    return (first_failed + 0.1) / (first_finished + 8)
