"""Checking a host's commitments on a CPU, by recomputing tiles that are picked afterwards."""

from collections.abc import Sequence
from typing import NamedTuple

from blake3 import blake3

from meshpeer.gpu.proof.merkle import LEAF_DIGESTS, opens
from meshpeer.gpu.proof.plan import SWEEPS, TILE, Plan, Product
from meshpeer.gpu.proof.prover import Opened
from meshpeer.gpu.proof.reference import Words, block, digests, low_bytes, round_keys

WORK_SAMPLES = 56  # a host that skips a tenth of the work is caught in 99.7% of challenges
MEMORY_SAMPLES = 16  # a host that lacks a quarter of the memory is caught in 99%
MEMORY_WIDTH = 4 * TILE  # in entries, since a kept word holds the low bytes of four

Roots = Sequence[bytes]  # one for each GPU


class Leaf(NamedTuple):
    gpu: int
    tree: int
    leaf: int


class Transcript(NamedTuple):
    plan: Plan
    work_seed: bytes
    memory_seed: bytes
    sweep_seed: bytes
    roots: Sequence[Roots]  # of the work, then of each sweep
    pick_seed: bytes


def sweep_key(seed: bytes, earlier: Sequence[Roots]) -> int:
    """Derive a sweep's key from the roots of all earlier sweeps, on every GPU.

    The host therefore has to read its whole memory again for each sweep.
    """
    return int.from_bytes(blake3(b"".join(root for roots in earlier for root in roots), key=seed).digest(4))


def _tiles(product: Product, width: int) -> int:
    return product.rounds * product.side**2 // (TILE * width)


def _picks(plan: Plan, gpus: int, seed: bytes) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Pick the samples of the work and of the memory. Each sample is a GPU and a tile."""

    def pick(name: bytes, samples: int, tiles: int) -> list[tuple[int, int]]:
        random_bytes = blake3(name, key=seed).digest(8 * samples)
        return [
            divmod(int.from_bytes(random_bytes[8 * n : 8 * n + 8]) % (gpus * tiles), tiles)
            for n in range(samples)
        ]

    work = pick(b"work", WORK_SAMPLES, _tiles(plan.work, TILE))
    memory = pick(b"memory", MEMORY_SAMPLES, _tiles(plan.memory, MEMORY_WIDTH))
    return work, memory


def wanted_leaves(plan: Plan, gpus: int, seed: bytes) -> list[Leaf]:
    work, memory = _picks(plan, gpus, seed)
    leaves = [Leaf(gpu, 0, tile // LEAF_DIGESTS) for gpu, tile in work]
    leaves += [Leaf(gpu, 1 + sweep, tile // LEAF_DIGESTS) for gpu, tile in memory for sweep in range(SWEEPS)]
    return sorted(set(leaves))


def find_fault(transcript: Transcript, openings: Sequence[Opened]) -> str | None:
    """Check the openings against the commitments, and then the sampled tiles. Returns the first fault."""
    plan, roots = transcript.plan, transcript.roots
    wanted = wanted_leaves(plan, len(roots[0]), transcript.pick_seed)
    if len(openings) != len(wanted):
        return "it did not open its commitment"
    leaves = {}
    for place, (data, path) in zip(wanted, openings, strict=True):
        tiles = _tiles(plan.memory, MEMORY_WIDTH) if place.tree else _tiles(plan.work, TILE)
        leaf_count = (tiles + LEAF_DIGESTS - 1) // LEAF_DIGESTS
        if not opens(roots[place.tree][place.gpu], leaf_count, place.leaf, data, path):
            return "its answer is not what it committed to"
        leaves[place] = data
    return _check_samples(transcript, leaves)


def _check_samples(transcript: Transcript, leaves: dict[Leaf, bytes]) -> str | None:
    """Recompute the sampled tiles, and compare their digests with those in the opened leaves."""
    plan, roots = transcript.plan, transcript.roots

    def committed(gpu: int, tree: int, tile: int) -> bytes:
        leaf, at = divmod(tile, LEAF_DIGESTS)
        return leaves[Leaf(gpu, tree, leaf)][4 * at : 4 * at + 4]

    work, memory = _picks(plan, len(roots[0]), transcript.pick_seed)
    for gpu, tile in dict.fromkeys(work):  # a small product has fewer tiles than there are samples
        entries, key = _recompute(plan.work, transcript.work_seed, gpu, tile, TILE)
        if committed(gpu, 0, tile) != digests(entries, key):
            return "its products are wrong"
    keys = [sweep_key(transcript.sweep_seed, roots[1 : 1 + sweep]) for sweep in range(SWEEPS)]
    for gpu, tile in dict.fromkeys(memory):
        entries, _ = _recompute(plan.memory, transcript.memory_seed, gpu, tile, MEMORY_WIDTH)
        kept = low_bytes(entries)
        if any(committed(gpu, 1 + sweep, tile) != digests(kept, key) for sweep, key in enumerate(keys)):
            return "it lacks the VRAM that it claims"
    return None


def _recompute(product: Product, seed: bytes, gpu: int, tile: int, width: int) -> tuple[Words, int]:
    round_, place = divmod(tile, product.side**2 // (TILE * width))
    row, column = divmod(place, product.side // width)
    keys = round_keys(seed, gpu, round_)
    return block(keys, product.inner, row * TILE, TILE, column * width, width), keys.digest
