"""Limits on what a host gives away. Identities are free, so there is one for all buyers together too."""

from dataclasses import dataclass

REMEMBERED_BUYERS = 10_000


@dataclass(frozen=True)
class Rate:
    burst: int
    every_ms: int


class RateLimiter:
    """Token buckets, each kept as the time at which it will be full again."""

    def __init__(self, each: Rate, everyone: Rate | None = None) -> None:
        self._each = each
        self._everyone = everyone
        self._full_ms: dict[str, int] = {}

    def _buckets(self, buyer: str, known: bool) -> list[tuple[str, Rate]]:
        """Strangers cannot use up the share of a buyer who is known."""
        return [(buyer, self._each)] + ([] if known or not self._everyone else [("", self._everyone)])

    def has(self, buyer: str, now_ms: int, *, known: bool) -> bool:
        return all(
            self._full_ms.get(key, now_ms) - now_ms <= (rate.burst - 1) * rate.every_ms
            for key, rate in self._buckets(buyer, known)
        )

    def spend(self, buyer: str, now_ms: int, *, known: bool, tokens: int = 1) -> None:
        if len(self._full_ms) > REMEMBERED_BUYERS:
            self._full_ms = {key: full_ms for key, full_ms in self._full_ms.items() if full_ms > now_ms}
        for key, rate in self._buckets(buyer, known):
            self._full_ms[key] = (
                max(self._full_ms.get(key, now_ms), now_ms) + min(tokens, rate.burst) * rate.every_ms
            )

    def take(self, buyer: str, now_ms: int, *, known: bool = False) -> bool:
        if enough := self.has(buyer, now_ms, known=known):
            self.spend(buyer, now_ms, known=known)
        return enough
