"""What a provider asks for a GPU-hour."""

from dataclasses import dataclass

from meshpeer.market.matching import gpu_miss
from meshpeer.market.outside import CENT
from meshpeer.protocol.records import WEBGPU, GpuKind, Need


@dataclass(frozen=True)
class PriceList:
    default: int
    by_model: tuple[tuple[Need, int], ...] = ()
    floor: int = 0
    surge_percent: int = 0  # the rise when every GPU is leased
    volunteers: int = 0  # for a browser's GPU, whatever the rest say
    follow_percent: int | None = None  # of the going price outside, where there is one
    going: tuple[tuple[GpuKind, int], ...] = ()

    def listed(self, gpu: GpuKind) -> int:
        fitting = [(need, price) for need, price in self.by_model if gpu_miss(need, gpu) is None]
        closest = max(
            fitting, key=lambda row: (bool(row[0].family), bool(row[0].form), row[0].vram_bytes), default=None
        )
        return closest[1] if closest else self.default

    def price(self, gpu: GpuKind, leased: int, total: int) -> int:
        """It is lowest with nothing leased: that is the price in the record, and bounds every bid."""
        if gpu.family == WEBGPU:
            return self.volunteers
        base, going = self.listed(gpu), dict(self.going).get(gpu)
        if going and self.follow_percent:  # in cents, since each change is gossiped
            base = max(going * self.follow_percent // 100 // CENT, 1) * CENT
        return max(self.floor, base + base * self.surge_percent * leased // (100 * total))
