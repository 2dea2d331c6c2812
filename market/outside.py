"""What other markets charge for a GPU-hour, and what to make of it. A dollar counts as one USDC."""

from collections.abc import Iterable
from statistics import median_low

from meshpeer.protocol.codec import Amount, Model, Text
from meshpeer.protocol.money import USDC
from meshpeer.protocol.records import GpuCount, GpuKind

CENT = USDC // 100
LEAST, MOST = 2 * CENT, 100 * USDC  # beyond these, a figure is a fault in its feed
FARTHEST = 4  # times the operator's own price, either way
SAME_VRAM = 0.15  # 80 GB is 81,559 MiB to one source, and 80 GiB to another


class OutsidePrice(Model):
    market: Text
    gpu: GpuKind  # with no VRAM where the source gives none
    count: GpuCount  # that must be rented together
    price: Amount


def is_plausible(price: int) -> bool:
    return LEAST <= price <= MOST


def is_like(theirs: GpuKind, ours: GpuKind) -> bool:
    """Not by form, which most sources leave out."""
    sized = not theirs.vram_bytes or abs(theirs.vram_bytes - ours.vram_bytes) <= SAME_VRAM * ours.vram_bytes
    return theirs.family == ours.family and sized


def going_price(prices: Iterable[OutsidePrice], gpu: GpuKind, own_price: int) -> int | None:
    """The median of each market's lowest, so that one wild market among three does not count."""
    lowest: dict[str, int] = {}
    for each in prices:
        if is_like(each.gpu, gpu) and own_price <= FARTHEST * each.price <= FARTHEST**2 * own_price:
            lowest[each.market] = min(each.price, lowest.get(each.market, each.price))
    return median_low(lowest.values()) if lowest else None
