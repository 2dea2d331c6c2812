"""The sealed-bid, first-price auction. The buyer runs it, and could fake a second price."""

from collections.abc import Mapping
from dataclasses import dataclass

from meshpeer.market.matching import Demand, offer_miss
from meshpeer.protocol.deals import Bid
from meshpeer.protocol.errors import PeerFault

DATA_DISCOUNT = 0.95


@dataclass(frozen=True)
class Experience:
    """What this buyer has seen of a host, first hand."""

    finished: int = 0
    failed: int = 0
    has_data: bool = False


def expected_cost(price: int, speed: int, seen: Experience) -> float:
    """Lower wins. One unit is added to the price so that free hosts are ranked too."""
    tries = 1 + seen.failed / (seen.finished + 2)
    return (price + 1) / speed * tries * (DATA_DISCOUNT if seen.has_data else 1)


def winner(bids: Mapping[str, float], silent: Mapping[str, float]) -> str | None:
    """The best bidder, once no silent host's lowest possible cost could beat it."""
    best = min(bids, key=lambda peer: (bids[peer], peer), default=None)
    if best is None or any(floor < bids[best] for floor in silent.values()):
        return None
    return best


def check_bid(bid: Bid, demand: Demand, buyer: str, nonce: bytes, age_ms: int) -> None:
    """`age_ms` is by the buyer's clock, so the two clocks need not agree."""
    if bid.buyer != buyer or bid.nonce != nonce:
        raise PeerFault("a bid replayed from another auction")
    if age_ms >= bid.expires_ms - bid.issued_ms:
        raise PeerFault("an expired bid")
    if bid.offer.count != demand.need.count:
        raise PeerFault("a bid for another number of GPUs")
    if demand.need.container and bid.runtime != "container":
        raise PeerFault("a bid to run the job without its image")
    if miss := offer_miss(demand, bid.offer, bid.terms):
        raise PeerFault(miss.reason)
