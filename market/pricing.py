"""What a provider asks for a GPU-hour."""

from dataclasses import dataclass

from meshpeer.market.matching import gpu_miss
from meshpeer.market.outside import CENT
from meshpeer.protocol.records import GpuKind, Need


@dataclass(frozen=True)
class PriceList:
    default: int
    by_model: tuple[tuple[Need, int], ...] = ()
    floor: int = 0
    surge_percent: int = 0  # the rise when every GPU is leased
    volunteers: int = 0  # the price of a browser's GPU, to which no other field applies
    follow_percent: int | None = None  # Ask this share of other markets' going price, if one is known.
    going: tuple[tuple[GpuKind, int], ...] = ()

    def listed(self, gpu: GpuKind) -> int:
        """Return the configured price. The most specific rule that matches the GPU wins."""
        fitting = [(need, price) for need, price in self.by_model if gpu_miss(need, gpu) is None]
        closest = max(
            fitting, key=lambda row: (bool(row[0].family), bool(row[0].form), row[0].vram_bytes), default=None
        )
        return closest[1] if closest else self.default

    def price(self, gpu: GpuKind, leased: int, total: int) -> int:
        """Return the price of a GPU-hour while `leased` of the host's `total` GPUs are leased.

        The price is lowest when nothing is leased. The host's record shows that price, and no bid is below
        it.
        """
        if gpu.is_volunteered:
            return self.volunteers
        base = self.listed(gpu)
        going = dict(self.going).get(gpu)
        if going and self.follow_percent:
            # Round down to whole cents, because each change of price is gossiped.
            cents = going * self.follow_percent // 100 // CENT
            base = max(cents, 1) * CENT
        surge = base * self.surge_percent * leased // (100 * total)
        return max(self.floor, base + surge)
