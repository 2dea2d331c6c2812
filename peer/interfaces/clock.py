"""Time and randomness."""

from typing import Protocol

import trio


class Clock(Protocol):
    """Wall-clock time and random bytes. Elapsed time comes from trio's clock."""

    def now_ms(self) -> int: ...

    def random(self, size: int) -> bytes: ...


def monotonic_ms() -> int:
    return int(trio.current_time() * 1000)
