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
    """Small products run slowly, so each guess sizes the next, until one lasts about as long as it should."""
    claim = Benchmark(backend=backend, ops_per_s=FIRST_GUESS_OPS_PER_S)
    for _ in range(GUESSES):
        team = ProverGroup(workers, plan_for(kind, claim))
        await team.warm()
        began = trio.current_time()
        await team.multiply(os.urandom(32))
        took_s = trio.current_time() - began
        claim = Benchmark(backend=backend, ops_per_s=int(team.plan.work.ops / took_s))
        if took_s > 0.8 * WORK_S:
            break
    return claim


async def measure(
    gpus: Sequence[Gpu], backend: str, opener: Workers = open_workers
) -> tuple[Benchmark, Verdict]:
    """Like GPUs, all at once, since they share power and cooling. The slowest sets the figure."""
    kind = gpus[0].kind
    async with opener(gpus, backend) as workers:
        claim = simulated_claim(kind) if kind.simulated else await _find_speed(workers, kind, backend)
        team = ProverGroup(workers, plan_for(kind, claim))
        await team.warm()
        verdict = await examine(
            team, team.plan, len(gpus), claim.ops_per_s, os.urandom, trio.to_thread.run_sync
        )
    if fault := verdict.wrong or verdict.slow:
        raise MeshError(
            f"The {kind.model} would fail a buyer's challenge: {fault}. Is anything else using it?"
        )
    return claim if kind.simulated else Benchmark(backend=backend, ops_per_s=verdict.ops_per_s), verdict
