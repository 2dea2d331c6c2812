"""Time and randomness."""

from typing import Protocol

import trio


class Clock(Protocol):
    """The calendar and chance. Elapsed time is trio's clock."""

    def now_ms(self) -> int: ...

    def random(self, size: int) -> bytes: ...


def monotonic_ms() -> int:
    return int(trio.current_time() * 1000)
