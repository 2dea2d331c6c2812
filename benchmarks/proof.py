"""The GPU challenge: the buyer's time on one core and, where there is a CUDA card, the prover's rate.

It also runs alone, with only the packages that `pytest -m hardware` needs.
"""

import os
import subprocess
import sys
from functools import partial

from figures import in_turn, row, timed

from meshpeer.gpu.catalogue import identify
from meshpeer.gpu.proof import verifier
from meshpeer.gpu.proof.merkle import Tree
from meshpeer.gpu.proof.plan import SWEEPS, TILE, plan_for, work_for
from meshpeer.gpu.proof.prover import Prover, load_kernel
from meshpeer.gpu.proof.reference import digests, low_bytes
from meshpeer.protocol.records import Benchmark

H100 = identify("NVIDIA H100 80GB HBM3", 81_559 * 2**20)


def verify_an_h100():
    """A full-size transcript that is right wherever it will be sampled, since no CPU could make all of it."""
    plan = plan_for(H100, Benchmark(backend="cuda", ops_per_s=12 * 10**14))
    seeds = [os.urandom(32) for _ in range(4)]
    work, memory = verifier._picks(plan, 1, seeds[3])

    def tree(product, width, answers):
        data = bytearray(4 * verifier._tiles(product, width))
        for tile, digest in answers:
            data[4 * tile : 4 * tile + 4] = digest
        return Tree(bytes(data))

    right = [(tile, digests(*verifier._recompute(plan.work, seeds[0], 0, tile, TILE))) for _, tile in work]
    kept = [
        (tile, low_bytes(verifier._recompute(plan.memory, seeds[1], 0, tile, 4 * TILE)[0]))
        for _, tile in memory
    ]
    trees = [tree(plan.work, TILE, right)]
    for _ in range(SWEEPS):
        key = verifier.sweep_key(seeds[2], [[each.root] for each in trees[1:]])
        trees.append(tree(plan.memory, 4 * TILE, [(tile, digests(words, key)) for tile, words in kept]))
    transcript = verifier.Transcript(plan, *seeds[:3], [[each.root] for each in trees], seeds[3])
    openings = [trees[leaf.tree].open(leaf.leaf) for leaf in verifier.wanted_leaves(plan, 1, seeds[3])]

    def verify():
        assert verifier.find_fault(transcript, openings) is None

    return timed(verify)


def prover_rates():
    import torch

    work, prover = work_for(12 * 10**14), Prover(load_kernel("cuda"), 0)
    factor = torch.randint(-128, 128, (work.side, work.inner), dtype=torch.int8, device="cuda")

    def bare():
        for _ in range(work.rounds):
            torch._int_mm(factor, factor.t())
        torch.cuda.synchronize()

    contenders = partial(prover.multiply, work, os.urandom(32)), bare
    rates = in_turn(6, *(partial(lambda run: work.ops / timed(run), run) for run in contenders))
    return [side[1:] for side in rates]  # the first compiles


def has_cuda():
    probe = "import torch; assert torch.cuda.is_available()"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def proof_figures():
    one_core = os.environ | {"OPENBLAS_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
    times = [
        float(line)
        for line in subprocess.check_output([sys.executable, __file__, "verify"], env=one_core).split()
    ]
    yield row("verify an H100, one core", times, [0.5, 0.5], "the budget", "ms", 1000, 1)
    if has_cuda():
        yield row("prove, int8 work", *prover_rates(), "bare torch._int_mm", "TOPS", 1e-12, 0.7)


if __name__ == "__main__":
    if sys.argv[1:]:
        for _ in range(7):
            print(verify_an_h100())
    else:
        for line in proof_figures():
            print(line)
