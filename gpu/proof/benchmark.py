"""A host's benchmark: the buyer's challenge, run on itself."""

import os
from collections.abc import Sequence

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.challenge import Verdict, examine
from meshpeer.gpu.proof.plan import WORK_S, plan_for, simulated_claim
from meshpeer.gpu.proof.prover_group import ProverGroup, Worker, Workers
from meshpeer.gpu.proof.workers import open_workers
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.records import Benchmark, GpuKind

FIRST_GUESS_OPS_PER_S = 10**9
GUESSES = 8


async def _find_speed(workers: Sequence[Worker], kind: GpuKind, backend: str) -> Benchmark:
    """Estimate the GPUs' speed by timing larger and larger products.

    Small products run slowly, so each estimate sizes the next product, until one takes about WORK_S.
    """
    claim = Benchmark(backend=backend, ops_per_s=FIRST_GUESS_OPS_PER_S)
    for _ in range(GUESSES):
        provers = ProverGroup(workers, plan_for(kind, claim))
        await provers.warm()
        began = trio.current_time()
        await provers.multiply(os.urandom(32))
        took_s = trio.current_time() - began
        claim = Benchmark(backend=backend, ops_per_s=int(provers.plan.work.ops / took_s))
        if took_s > 0.8 * WORK_S:
            break
    return claim


async def measure(
    gpus: Sequence[Gpu], backend: str, opener: Workers = open_workers
) -> tuple[Benchmark, Verdict]:
    """Benchmark GPUs of one kind. The slowest sets the figure.

    They run at the same time, because they share power and cooling.
    """
    kind = gpus[0].kind
    async with opener(gpus, backend) as workers:
        claim = simulated_claim(kind) if kind.simulated else await _find_speed(workers, kind, backend)
        provers = ProverGroup(workers, plan_for(kind, claim))
        await provers.warm()
        verdict = await examine(
            provers, provers.plan, len(gpus), claim.ops_per_s, os.urandom, trio.to_thread.run_sync
        )
    if fault := verdict.wrong or verdict.slow:
        raise MeshError(
            f"The {kind.model} would fail a buyer's challenge: {fault}. Is anything else using it?"
        )
    if kind.simulated:
        return claim, verdict
    return Benchmark(backend=backend, ops_per_s=verdict.ops_per_s), verdict
