import os
import subprocess
import sys
from pathlib import Path

import trio
from scenes import market, submit, wait

from meshpeer.simulations.simulator import simulate


async def busy_day(sim):
    *buyers, first, _, _ = await market(sim, 2_000_000, 2_500_000, 3_000_000, buyers=2)
    jobs = [(b, submit(b, f"echo {n}; sleep {7 * n}", gpu="h100:2")) for n in range(1, 5) for b in buyers]
    await trio.sleep(12)
    await first.crash()
    results = [await wait(buyer, job) for buyer, job in jobs]
    assert {result.state for result in results} == {"succeeded"}
    assert any(len(result.attempts) == 2 for result in results)
    assert sim.contracts.supply == sim.supply


def test_one_seed_gives_one_trace():
    first, again, other = (simulate(seed, busy_day) for seed in (7, 7, 8))
    assert first.trace_hash == again.trace_hash != other.trace_hash


def test_the_trace_is_the_same_in_another_process():
    script = (
        f"import runpy; t = runpy.run_path({__file__!r}); print(t['simulate'](7, t['busy_day']).trace_hash)"
    )
    env = os.environ | {"PYTHONHASHSEED": "12345", "PYTHONPATH": str(Path(__file__).parents[1] / "harness")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.strip() == simulate(7, busy_day).trace_hash
