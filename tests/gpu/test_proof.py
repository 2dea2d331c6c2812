"""The challenge's arithmetic, on every kernel, and its odds against a cheat."""

import os
import random

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.catalogue import CARDS, identify
from meshpeer.gpu.proof import merkle, reference, verifier
from meshpeer.gpu.proof.benchmark import measure
from meshpeer.gpu.proof.plan import SWEEPS, Plan, Product, implausible, plan_for
from meshpeer.gpu.proof.prover import Prover, load_kernel
from meshpeer.gpu.proof.prover_group import ProverGroup
from meshpeer.gpu.proof.reference import NumpyKernel, round_keys
from meshpeer.gpu.proof.workers import open_workers
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.records import Benchmark

SEED = bytes(range(32))
H100 = identify("NVIDIA H100 80GB HBM3", 81_559 * 2**20)


def needs(module):
    return __import__(module) if os.environ.get("CI") else pytest.importorskip(module)


def needs_webgpu():
    if not needs("wgpu").gpu.enumerate_adapters_sync() and not os.environ.get("CI"):
        pytest.skip("no Vulkan driver")


@pytest.fixture(scope="module", params=["torch", "torch fused", "wgpu"])
def kernel(request):
    if request.param == "wgpu":
        needs_webgpu()
        return load_kernel("webgpu")
    needs("torch")
    from meshpeer.gpu.proof.torch_kernel import TorchKernel

    return TorchKernel("cpu", fused="fused" in request.param)


def test_the_reference_is_the_exact_integer_product():
    keys = round_keys(SEED, 0, 0)
    positions = np.arange(64 * 4096, 128 * 4096, dtype=np.uint32).reshape(64, -1)
    left, right = (reference._entries(k, positions).astype(np.int64) for k in (keys.left, keys.right))
    assert (reference.block(keys, 16_384, 64, 64, 64, 64).view(np.int32) == left @ right.T).all()
    assert (left.min(), left.max(), np.linalg.matrix_rank(left)) == (-128, 127, 64)


def test_a_digest_is_not_linear():
    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 64, 64), dtype=np.uint32)
    of = [int.from_bytes(reference.digests(x, 7), "little") for x in (a + b, a * 0, a, b)]
    assert (of[0] + of[1]) % 2**32 != (of[2] + of[3]) % 2**32
    assert reference.digests(a, 7) != reference.digests(a[::-1], 7)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("product", [Product(256, 16_384, 1), Product(512, 64, 3)])
def test_every_kernel_gives_the_same_bits(kernel, product):
    def answers(kernel):
        rounds = [round_keys(SEED, 1, number) for number in range(product.rounds)]
        kernel.fill(product, rounds)
        return kernel.multiply(product, rounds), kernel.sweep(1), kernel.sweep(0xFFFFFFFE)

    assert answers(kernel) == answers(NumpyKernel())


@given(st.integers(1, 9000), st.data())
def test_a_leaf_opens_only_as_it_was_committed(digests, data):
    tree, leaves = merkle.Tree(random.Random(digests).randbytes(4 * digests)), -(-digests // 1024)
    leaf = data.draw(st.integers(0, leaves - 1))
    content, path = tree.open(leaf)
    assert merkle.opens(tree.root, leaves, leaf, content, path)
    assert not merkle.opens(tree.root, leaves, leaf, bytes([content[0] ^ 1]) + content[1:], path)
    assert not merkle.opens(tree.root, leaves, leaf, content, [*path, tree.root])


class Skipper(NumpyKernel):
    """It guesses a share of the digests."""

    def __init__(self, work=0.0, memory=0.0):
        super().__init__()
        self.work, self.memory = work, memory

    def guess(self, digests, share):
        guessed = np.frombuffer(digests, np.uint32).copy()
        guessed[: round(share * len(guessed))] = 0
        return guessed.tobytes()

    def multiply(self, product, rounds):
        return self.guess(super().multiply(product, rounds), self.work)

    def sweep(self, key):
        return self.guess(super().sweep(key), self.memory)


@pytest.mark.parametrize(
    ("cheat", "least", "most"), [({}, 0, 0), ({"work": 0.1}, 0.99, 1), ({"memory": 0.5}, 0.99, 1)]
)
def test_the_odds_of_catching_a_cheat(cheat, least, most):
    plan, prover, roots = Plan(Product(256, 64, 10), Product(256, 64, 10)), Prover(Skipper(**cheat), 0), []
    work = [prover.multiply(plan.work, SEED)]
    prover.fill(plan.memory, SEED)
    for _ in range(SWEEPS):
        roots.append([prover.sweep(verifier.sweep_key(SEED, roots))])
    trials, caught = 500 if cheat else 20, 0
    for trial in range(trials):
        transcript = verifier.Transcript(plan, SEED, SEED, SEED, [work, *roots], trial.to_bytes(32))
        openings = prover.open(
            [(w.tree, w.leaf) for w in verifier.wanted_leaves(plan, 1, transcript.pick_seed)]
        )
        caught += verifier.find_fault(transcript, openings) is not None
    assert least <= caught / trials <= most


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_each_cards_plan_lasts_about_a_second_and_fits_in_it(card):
    gpu = identify(card.name, card.vram_mib * 2**20)
    claim = Benchmark(backend="cuda" if card.is_nvidia else "webgpu", ops_per_s=card.int8_ops_per_s // 2)
    work, memory = plan_for(gpu, claim)
    assert implausible(gpu, claim) is None
    assert 0.85 < work.ops / claim.ops_per_s < 1.2
    kept, factors = memory.rounds * memory.side**2, memory.side * (2 * memory.inner + 4 * memory.side)
    assert 0.79 * gpu.vram_bytes < kept < kept + factors < 0.85 * gpu.vram_bytes


@pytest.mark.parametrize(
    ("gpu", "claim", "doubt"),
    [
        (H100, None, "no benchmark"),
        (H100, ("cuda", 500 * 10**12), "too slow"),  # an A100's best
        (H100, ("webgpu", 10**15), "proves too little"),
        (H100, ("numpy", 10**15), "proves too little"),
        (H100.model_copy(update={"form": "made-up"}), ("cuda", 500 * 10**12), "too slow"),
        (H100.model_copy(update={"vram_bytes": 10**9}), ("cuda", 10**15), "VRAM"),
    ],
)
def test_the_catalogue_doubts_what_the_model_cannot_be(gpu, claim, doubt):
    assert doubt in implausible(gpu, claim and Benchmark(backend=claim[0], ops_per_s=claim[1]))


async def test_a_benchmark_through_worker_processes_on_webgpu(monkeypatch):
    needs_webgpu()
    for limit in ("plan.NETWORK_S", "challenge.SWEEPS_LIMIT_S"):  # a shared processor keeps no steady pace
        monkeypatch.setattr(f"meshpeer.gpu.proof.{limit}", 60)
    benchmark, verdict = await measure([Gpu("0", identify("llvmpipe", 4 * 2**20), "amd")], "webgpu")
    assert (benchmark.backend, verdict.wrong, verdict.slow) == ("webgpu", None, None)


async def test_a_worker_that_fails_says_why():
    with trio.fail_after(60), pytest.raises(MeshError, match="prover failed"):
        async with open_workers([Gpu("GPU-none", H100, "nvidia")], "cuda") as workers:
            await ProverGroup(workers, Plan(Product(256, 64, 1), Product(256, 64, 1))).warm()
