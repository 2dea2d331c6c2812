"""Setting a challenge and judging it. A buyer does this to a host, and a host to itself for its benchmark."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import trio

from meshpeer.gpu.proof.plan import SWEEPS, SWEEPS_LIMIT_S, Plan, work_limit_s
from meshpeer.gpu.proof.prover import Opened
from meshpeer.gpu.proof.verifier import Roots, Transcript, find_fault

T = TypeVar("T")


class Candidate(Protocol):
    async def multiply(self, seed: bytes) -> Roots: ...

    async def fill(self, seed: bytes) -> None: ...

    async def sweep(self, seed: bytes) -> Sequence[Roots]: ...

    async def open(self, seed: bytes) -> Sequence[Opened]: ...


class Verdict(NamedTuple):
    ops_per_s: int  # of each GPU, with the network's delay counted against it
    sweep_s: float
    wrong: str | None
    slow: str | None


async def _timed(work: Awaitable[T]) -> tuple[T, float]:
    began = trio.current_time()
    result = await work
    return result, trio.current_time() - began


async def examine(
    candidate: Candidate,
    plan: Plan,
    gpus: int,
    claimed_ops_per_s: int,
    random: Callable[[int], bytes],
    compute: Callable[[Callable[[], Any]], Awaitable[Any]],
) -> Verdict:
    """Put a candidate through the challenge, and judge its answers and its speed.

    Each seed is revealed only after the candidate has committed to the step before it.
    """
    work_seed, memory_seed, sweep_seed, pick_seed = (random(32) for _ in range(4))
    work_roots, work_s = await _timed(candidate.multiply(work_seed))
    await candidate.fill(memory_seed)
    sweep_roots, sweeps_s = await _timed(candidate.sweep(sweep_seed))
    openings = await candidate.open(pick_seed)
    roots = [work_roots, *sweep_roots]
    wrong: str | None = "it did not answer for every GPU"
    if len(sweep_roots) == SWEEPS and all(len(each) == gpus for each in roots):
        transcript = Transcript(plan, work_seed, memory_seed, sweep_seed, roots, pick_seed)
        wrong = await compute(partial(find_fault, transcript, openings))
    ops_per_s = int(plan.work.ops / max(work_s, 1e-6))
    slow = None
    if work_s > work_limit_s(plan.work, claimed_ops_per_s):
        slow = f"it has {ops_per_s / claimed_ops_per_s:.0%} of the speed that it claims"
    elif sweeps_s > SWEEPS_LIMIT_S:
        slow = "it reads its memory too slowly to have the VRAM that it claims"
    return Verdict(ops_per_s, sweeps_s / SWEEPS, wrong, slow)
