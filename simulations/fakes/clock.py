"""Virtual time and seeded randomness. The only module that touches trio's private scheduler."""

import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
import trio.testing
from trio._core import _run

T = TypeVar("T")

EPOCH_MS = 1_800_000_000_000


class SimClock:
    def __init__(self, seed: str, skew_ms: int = 0) -> None:
        self.skew_ms = skew_ms
        self._random = random.Random(seed)

    def now_ms(self) -> int:
        return EPOCH_MS + self.skew_ms + int(trio.current_time() * 1000)

    def random(self, size: int) -> bytes:
        return self._random.randbytes(size)


def run_virtually(seed: int, main: Callable[[], Awaitable[T]]) -> T:
    """Run `main` on a clock that jumps ahead whenever all tasks wait.

    trio shuffles its ready tasks, so the shuffle is seeded too.
    """
    settings = vars(_run)
    before = settings["_ALLOW_DETERMINISTIC_SCHEDULING"]
    settings["_ALLOW_DETERMINISTIC_SCHEDULING"] = True
    _run._r.seed(seed)
    try:
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        settings["_ALLOW_DETERMINISTIC_SCHEDULING"] = before
