"""How big a challenge is, and how fast it must be answered. Both sides work this out from the bid."""

import math
from typing import NamedTuple

from meshpeer.gpu.catalogue import card_of
from meshpeer.protocol.records import WEBGPU, Benchmark, GpuKind

TILE = 64  # a digest covers 64 x 64 words
LARGEST_INNER = 16_384
# This holds whatever speed is claimed. Otherwise a fast card could recompute a slow card's memory on demand.
LEAST_INNER = 1024

WORK_S = 1.0
TOLERANCE = 0.75  # of the claimed speed
NETWORK_S = 0.3  # fixed, because a host could inflate any round trip that we measured

FILLED = 0.8  # of the claimed VRAM; the rest is for the driver and the factors
FILL_S = 2.0
SWEEPS = 8
SWEEP_S = 0.2  # cards read all their memory in under 0.1 s, and making it again takes about FILL_S

# The least speed, as a share of the maker's int8 rating. WebGPU cannot reach the matrix units.
FLOORS = {"cuda": 0.3, "webgpu": 0.001}
LEAST_OPS_PER_S = 10**11  # for a card that is not in the catalogue; above what a CPU core does in NumPy

# Simulated GPUs take the same challenge, shrunk until a CPU can answer it.
SIMULATED_SPEED, SIMULATED_VRAM = 1e-7, 1e-5


class Product(NamedTuple):
    """`rounds` products, each of two fresh matrices of `side` rows and `inner` columns."""

    side: int
    inner: int
    rounds: int

    @property
    def ops(self) -> int:
        return 2 * self.side**2 * self.inner * self.rounds


class Plan(NamedTuple):
    work: Product
    memory: Product  # the low byte of each entry is kept


def _power_of_two(number: float, least: int, most: int) -> int:
    return min(max(1 << int(math.log2(max(number, 1))), least), most)


def work_for(ops_per_s: float) -> Product:
    ops = ops_per_s * WORK_S
    side = _power_of_two((ops / 6) ** (1 / 3), 4 * TILE, LARGEST_INNER)
    return Product(side, side, max(round(ops / (2 * side**3)), 1))


def plan_for(gpu: GpuKind, claim: Benchmark) -> Plan:
    if gpu.is_volunteered:  # a browser does not report its VRAM, so it claims none
        return Plan(work_for(claim.ops_per_s), Product(4 * TILE, TILE, 1))
    size = gpu.vram_bytes * FILLED * (SIMULATED_VRAM if gpu.simulated else 1)
    side = _power_of_two(math.sqrt(size / 8), 4 * TILE, 8192)
    # Use the card's rated speed if it is known. Otherwise a host could understate its speed, and get memory
    # contents that are cheap to recompute.
    card = card_of(gpu)
    speed = card.int8_ops_per_s if card and claim.backend == "cuda" else claim.ops_per_s
    least = TILE if gpu.simulated else LEAST_INNER
    inner = _power_of_two(speed * FILL_S / (2 * max(size, 1)), least, LARGEST_INNER)
    return Plan(work_for(claim.ops_per_s), Product(side, inner, max(int(size) // side**2, 1)))


def work_limit_s(work: Product, ops_per_s: int) -> float:
    return work.ops / (TOLERANCE * ops_per_s) + NETWORK_S


SWEEPS_LIMIT_S = SWEEPS * SWEEP_S + NETWORK_S


def simulated_claim(gpu: GpuKind) -> Benchmark:
    card = card_of(gpu)
    return Benchmark(
        backend="numpy", ops_per_s=int((card.int8_ops_per_s if card else 1e14) * SIMULATED_SPEED)
    )


def implausible(gpu: GpuKind, claim: Benchmark | None) -> str | None:
    """Check a claim against the catalogue. Returns why it cannot be this card's, or None if it can."""
    card = card_of(gpu)
    if claim is None:
        return "having no benchmark of its GPUs"
    if gpu.simulated:
        sane = claim.backend in ("numpy", WEBGPU) and claim.ops_per_s <= 10**10 and gpu.vram_bytes <= 2**40
        return None if sane else "a benchmark that no simulated GPU has"
    if claim.backend not in FLOORS or (card and card.is_nvidia and claim.backend != "cuda"):
        return f"a benchmark by {claim.backend}, which proves too little for its GPU"
    least_ops_per_s = card.int8_ops_per_s * FLOORS[claim.backend] if card else LEAST_OPS_PER_S
    if claim.ops_per_s < least_ops_per_s:
        return "a benchmark too slow for its GPU model"
    if card and not 0.9 * card.least_vram_bytes <= gpu.vram_bytes <= 1.25 * card.most_vram_bytes:
        return "a VRAM size that its GPU model never has"
    return None if gpu.vram_bytes <= 2**40 else "a VRAM size that no GPU has"


def speed_of(gpu: GpuKind, claim: Benchmark | None) -> int:
    """The speed by which bids are ranked.

    It is the claimed speed, which a challenge will test, but no more than the card's rating.
    """
    card = card_of(gpu)
    if gpu.simulated or claim is None:
        return card.int8_ops_per_s if card else LEAST_OPS_PER_S
    return min(claim.ops_per_s, card.int8_ops_per_s) if card else claim.ops_per_s
