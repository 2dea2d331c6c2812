"""Whether a host's offer meets a buyer's need, and if not, why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from meshpeer.protocol.money import USDC, format_usdc
from meshpeer.protocol.records import GpuKind, Need, Offer, Record, Terms
from meshpeer.protocol.text import counted

# A host's terms decide how much of the buyer's money is locked, and for how long.
MAX_LEAST_DEPOSIT = 10 * USDC
MAX_WITHDRAW_DELAY_S = 7 * 86_400


@dataclass(frozen=True, order=True)
class Miss:
    rank: int  # the higher, the closer the host came
    reason: str


@dataclass(frozen=True)
class Demand:
    need: Need
    max_price: int | None = None  # kept from the hosts, who would bid up to it


def gpu_miss(need: Need, gpu: GpuKind) -> Miss | None:
    if need.family not in (None, gpu.family):
        return Miss(1, f"another GPU model ({gpu.family})")
    if need.form not in (None, gpu.form):
        return Miss(2, f"another form of the GPU ({gpu.form or 'unknown'})")
    if gpu.vram_bytes < need.vram_bytes:
        return Miss(3, f"too little VRAM ({gpu.vram_bytes / 2**30:.0f} GiB)")
    return None


def offer_miss(demand: Demand, offer: Offer, terms: Terms | None) -> Miss | None:
    if miss := gpu_miss(demand.need, offer.gpu):
        return miss
    if offer.count < demand.need.count:
        return Miss(4, f"too few GPUs ({offer.count})")
    if demand.max_price is not None and offer.price > demand.max_price:
        if demand.max_price == 0:
            return Miss(5, "having a price, where your budget or maximum is 0")
        return Miss(5, f"a price above your maximum of {format_usdc(demand.max_price)}")
    if offer.price == 0:
        return None
    if terms is None:
        return Miss(6, "a price with no way to pay it")
    if terms.least_deposit > MAX_LEAST_DEPOSIT:
        return Miss(6, f"wanting a deposit above {format_usdc(MAX_LEAST_DEPOSIT)} USDC")
    if terms.withdraw_delay_s > MAX_WITHDRAW_DELAY_S:
        return Miss(6, "locking deposits for more than 7 days")
    return None


def match(demand: Demand, record: Record) -> list[Offer] | Miss:
    """The record's offers that fit, or its nearest miss."""
    verdicts = [(offer, offer_miss(demand, offer, record.terms)) for offer in record.offers]
    fitting = [offer for offer, miss in verdicts if miss is None]
    if not fitting:
        return max((miss for _, miss in verdicts if miss), default=Miss(0, "having no GPUs"))
    if demand.need.container and "container" not in record.runtimes:
        return Miss(7, "having no container runtime")
    return fitting


def explain(reasons: Iterable[str], lowest_price: int | None = None) -> str:
    tally = Counter(reasons)
    if not tally:
        return "No host is known on this network. Check that its peers are up (meshctl offers)."
    causes = ", ".join(f"{number} for {reason}" for reason, number in tally.most_common(8))
    advice = "See meshctl offers."
    if lowest_price is not None:
        advice = f"The lowest price that fits is {format_usdc(lowest_price)} a GPU-hour."
    return f"No host matches: {counted(tally.total(), 'host')} turned down, {causes}. {advice}"
