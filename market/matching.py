"""Whether a host's offer meets a buyer's need, and if not, why."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from meshpeer.protocol.money import USDC, format_usdc
from meshpeer.protocol.records import WEBGPU, GpuKind, Machine, Need, Offer, Record, Terms
from meshpeer.protocol.runtime_kinds import runtime_kind
from meshpeer.protocol.text import counted, format_bytes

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
    if need.family != gpu.family and (need.family or gpu.family == WEBGPU):  # which runs no ordinary job
        return Miss(1, f"another GPU model ({gpu.family})")
    if need.form not in (None, gpu.form):
        return Miss(2, f"another form of the GPU ({gpu.form or 'unknown'})")
    if gpu.vram_bytes < need.vram_bytes:
        return Miss(3, f"too little VRAM ({gpu.vram_bytes / 2**30:.0f} GiB)")
    return None


def version(text: str) -> list[int]:
    return [*map(int, re.findall(r"[0-9]{1,4}", text)), 0, 0][:3]


def machine_miss(need: Need, machine: Machine) -> Miss | None:
    if need.regions and not any(f"{machine.region or ''}-".startswith(f"{each}-") for each in need.regions):
        return Miss(7, f"another region ({machine.region or 'none stated'})")
    if need.cuda and version(machine.cuda or "") < version(need.cuda):
        return Miss(7, f"an older CUDA ({machine.cuda or 'none'})")
    if machine.cpus < need.cpus:
        return Miss(7, f"too few CPUs ({machine.cpus})")
    if machine.ram_bytes < need.ram_bytes:
        return Miss(7, f"too little RAM ({format_bytes(machine.ram_bytes)})")
    if machine.disk_bytes < need.disk_bytes:
        return Miss(7, f"too little disk ({format_bytes(machine.disk_bytes)})")
    return None


def runtime_miss(need: Need, *, container: bool, encloses: bool, internet: bool) -> Miss | None:
    if need.container and not container:
        return Miss(7, "having no container runtime")
    if need.enclosed and not encloses:
        return Miss(7, "having no private network for a job")
    return Miss(7, "giving jobs no internet") if need.internet and not internet else None


def offer_miss(demand: Demand, offer: Offer, terms: Terms | None) -> Miss | None:
    if miss := gpu_miss(demand.need, offer.gpu):
        return miss
    if offer.count < demand.need.count:
        return Miss(4, f"too few GPUs ({offer.count})")
    if demand.need.linked and offer.linked < demand.need.count:
        return Miss(4, "GPUs that NVLink does not join")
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
    unfit = runtime_miss(
        demand.need,
        container=any(runtime_kind(name).needs_image for name in record.runtimes),
        encloses=record.encloses,
        internet=record.internet,
    )
    return unfit or machine_miss(demand.need, record.machine) or fitting


def explain(reasons: Iterable[str], lowest_price: int | None = None) -> str:
    receipt_chain = Counter(reasons)
    if not receipt_chain:
        return "No host is known on this network. Check that its peers are up (meshctl offers)."
    causes = ", ".join(f"{number} for {reason}" for reason, number in receipt_chain.most_common(8))
    advice = "See meshctl offers."
    if lowest_price is not None:
        advice = f"The lowest price that fits is {format_usdc(lowest_price)} a GPU-hour."
    return f"No host matches: {counted(receipt_chain.total(), 'host')} turned down, {causes}. {advice}"
