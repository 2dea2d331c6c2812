"""When an idle GPU goes to another market, and when it comes back."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class SubletTerms:
    start: tuple[str, ...]
    stop: tuple[str, ...]
    earns: int | None = None  # an hour there; or else a share of the going price
    earns_percent: int = 0
    idle_ms: int = 600_000
    term_ms: int = 3_600_000  # the least in either market
    margin_percent: int = 10

    def income(self, going_price: int | None) -> int | None:
        return self.earns or (going_price and going_price * self.earns_percent // 100)


class Outlook(NamedTuple):
    """For one GPU."""

    here: int  # an hour on the mesh
    there: int | None  # unknown while no price is fresh
    floor: int
    wanted: bool  # a buyer is waiting who could have it
    settled_ms: int  # since it last changed markets
    idle_ms: int = 0


def _beats(one: int, other: int, terms: SubletTerms) -> bool:
    return 100 * one > (100 + terms.margin_percent) * other


def why_lend(terms: SubletTerms, now: Outlook) -> str | None:
    if now.there is None or now.there < now.floor or now.settled_ms < terms.term_ms:
        return None
    if _beats(now.there, now.here, terms):
        return "the other market pays more"
    return "it is idle" if now.idle_ms >= terms.idle_ms and not now.wanted else None


def why_recall(terms: SubletTerms, now: Outlook) -> str | None:
    if now.settled_ms < terms.term_ms:
        return None
    if now.there is not None and now.there < now.floor:
        return "the other market pays less than `min_price`"
    return "a buyer would pay more" if now.wanted and _beats(now.here, now.there or 0, terms) else None
