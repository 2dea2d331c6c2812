"""Decides when a host lends an idle GPU to another market, and when it takes the GPU back."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class SubletTerms:
    start: tuple[str, ...]
    stop: tuple[str, ...]
    earns: int | None = None  # the income for an hour in the other market
    earns_percent: int = 0  # Without `earns`, the income is this share of the going price.
    idle_ms: int = 600_000
    term_ms: int = 3_600_000  # the shortest time that a GPU stays in either market
    margin_percent: int = 10

    def income(self, going_price: int | None) -> int | None:
        if self.earns:
            return self.earns
        if going_price is None:
            return None
        return going_price * self.earns_percent // 100


class Outlook(NamedTuple):
    """What is known about one GPU when the host chooses its market."""

    here: int  # the income for an hour on the mesh
    there: int | None  # the same in the other market, or None while no price is fresh
    floor: int
    wanted: bool  # whether a waiting buyer could use this GPU
    settled_ms: int  # the time since the GPU last changed markets
    idle_ms: int = 0


def _beats(one: int, other: int, terms: SubletTerms) -> bool:
    return 100 * one > (100 + terms.margin_percent) * other


def why_lend(terms: SubletTerms, now: Outlook) -> str | None:
    """Return the reason to lend the GPU to the other market now, or None to keep it."""
    if now.there is None or now.there < now.floor or now.settled_ms < terms.term_ms:
        return None
    if _beats(now.there, now.here, terms):
        return "the other market pays more"
    if now.idle_ms >= terms.idle_ms and not now.wanted:
        return "it is idle"
    return None


def why_recall(terms: SubletTerms, now: Outlook) -> str | None:
    """Return the reason to take the GPU back now, or None to leave it in the other market."""
    if now.settled_ms < terms.term_ms:
        return None
    if now.there is not None and now.there < now.floor:
        return "the other market pays less than `min_price`"
    if now.wanted and _beats(now.here, now.there or 0, terms):
        return "a buyer would pay more"
    return None
