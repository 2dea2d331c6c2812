"""Other markets' prices for a GPU-hour, and the going price among them. A dollar counts as one USDC."""

from collections.abc import Iterable
from statistics import median_low

from meshpeer.protocol.codec import Amount, Model, Text
from meshpeer.protocol.money import USDC
from meshpeer.protocol.records import GpuCount, GpuKind

CENT = USDC // 100
# A price outside this range is taken to be a fault in its feed.
MIN_PRICE = 2 * CENT
MAX_PRICE = 100 * USDC
MAX_RATIO = 4  # A price is ignored if it is over this many times above or below the operator's own.
VRAM_TOLERANCE = 0.15  # One source lists an 80 GB card as 81,559 MiB, and another as 80 GiB.


class OutsidePrice(Model):
    market: Text
    gpu: GpuKind  # Its VRAM is 0 if the source gives none.
    count: GpuCount  # how many GPUs must be rented together
    price: Amount


def is_plausible(price: int) -> bool:
    return MIN_PRICE <= price <= MAX_PRICE


def is_like(theirs: GpuKind, ours: GpuKind) -> bool:
    """Return whether two GPUs have the same family and similar VRAM. Most sources omit the form."""
    if theirs.family != ours.family:
        return False
    if not theirs.vram_bytes:
        return True
    return abs(theirs.vram_bytes - ours.vram_bytes) <= VRAM_TOLERANCE * ours.vram_bytes


def going_price(prices: Iterable[OutsidePrice], gpu: GpuKind, own_price: int) -> int | None:
    """Return the median of the markets' lowest prices for this GPU, or None if no market has one.

    With the median, one wrong market among three has no effect.
    """
    lowest: dict[str, int] = {}
    for each in prices:
        is_near = own_price <= MAX_RATIO * each.price and each.price <= MAX_RATIO * own_price
        if is_near and is_like(each.gpu, gpu):
            lowest[each.market] = min(each.price, lowest.get(each.market, each.price))
    return median_low(lowest.values()) if lowest else None
