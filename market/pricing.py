"""What a provider asks for a GPU-hour."""

from dataclasses import dataclass
from typing import Protocol

from meshpeer.market.matching import gpu_miss
from meshpeer.protocol.records import GpuKind, Need


class Pricing(Protocol):
    def price(self, gpu: GpuKind, leased: int, total: int) -> int:
        """It is lowest with nothing leased: that is the price in the record, and bounds every bid."""


@dataclass(frozen=True)
class PriceList:
    default: int
    by_model: tuple[tuple[Need, int], ...] = ()
    floor: int = 0
    surge_percent: int = 0  # the rise when every GPU is leased

    def price(self, gpu: GpuKind, leased: int, total: int) -> int:
        fitting = [(need, price) for need, price in self.by_model if gpu_miss(need, gpu) is None]
        closest = max(
            fitting, key=lambda row: (bool(row[0].family), bool(row[0].form), row[0].vram_bytes), default=None
        )
        base = closest[1] if closest else self.default
        return max(self.floor, base + base * self.surge_percent * leased // (100 * total))
