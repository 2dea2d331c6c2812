"""Which GPUs are free. Nothing here awaits, so a reservation is atomic."""

from collections import Counter
from collections.abc import Sequence

from meshpeer.gpu.backend import Gpu
from meshpeer.market.matching import gpu_miss
from meshpeer.peer.bell import Bell
from meshpeer.protocol.records import Need, Offer


class Stock:
    def __init__(self, devices: Sequence[Gpu], price: int) -> None:
        self.devices = devices
        self.holders: dict[str, str] = {}  # the lease on each GPU that has one
        self.freed = Bell()
        kinds = Counter(gpu.kind for gpu in devices)
        self.offers = tuple(Offer(gpu=kind, count=count, price=price) for kind, count in kinds.items())

    def fitting(self, need: Need) -> list[Offer]:
        """What we could bid if nothing were leased."""
        return [
            offer.model_copy(update={"count": need.count})
            for offer in self.offers
            if offer.count >= need.count and gpu_miss(need, offer.gpu) is None
        ]

    def free_for(self, offer: Offer) -> list[Gpu] | None:
        free = [gpu for gpu in self.devices if gpu.handle not in self.holders and gpu.kind == offer.gpu]
        return free[: offer.count] if len(free) >= offer.count else None

    def reserve(self, offer: Offer, lease: str) -> list[Gpu] | None:
        gpus = self.free_for(offer)
        self.holders.update((gpu.handle, lease) for gpu in gpus or ())
        return gpus

    def release(self, lease: str) -> None:
        self.holders = {gpu: holder for gpu, holder in self.holders.items() if holder != lease}
        self.freed.ring()
