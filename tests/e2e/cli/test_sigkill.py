"""Real processes, killed at their commits on the way from a deposit to a refund.

A restart takes seconds, so a few points are tried. MESHPEER_TEST_EVERY_POINT=1 tries them all.
"""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import alive, eventually

from meshpeer.sdk import Mesh, MeshError
from meshpeer.sdk.home import Home
from meshpeer.simulations.dev_chain import DevChain

MORTAL = [sys.executable, Path(__file__).with_name("mortal.py")]
SAMPLES = {"agent": [5, 11], "provider": [5, 14, 23]}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("victim", SAMPLES)
def test_both_ledgers_agree_with_the_chain_after_a_kill(buyer, tmp_path, victim):
    armed, every, started = tmp_path / "armed", "MESHPEER_TEST_EVERY_POINT" in os.environ, []
    with buyer.devnet("--peers", "1") as net, Mesh(buyer.home) as mesh:
        host, chain = buyer.hosts[0], DevChain(net["rpc_url"])
        home = Home(buyer.home if victim == "agent" else host.home)

        def start(point):
            words = ["agent", home.path] if victim == "agent" else ["provider", "run"]
            env = os.environ | {"MESHPEER_HOME": str(home.path), "ARMED": str(armed)}
            home.socket(victim).unlink(missing_ok=True)
            log = tmp_path / f"start-{len(started)}.log"
            with log.open("w") as output:
                node = subprocess.Popen([*MORTAL, str(point), *words], env=env, stdout=output, stderr=output)
            started.append(node)
            eventually(
                lambda: home.socket(victim).exists() or node.poll(), 60
            )  # an agent forks, and exits with 0
            assert home.socket(victim).exists(), log.read_text()
            return home.holder(victim)

        def despite_the_kill(step):
            def attempt():
                if not home.holder(victim):
                    start(-1)
                with suppress(MeshError, TimeoutError):
                    return step()
                return None

            return eventually(attempt, 60)

        for point in itertools.count() if every else SAMPLES[victim]:
            os.kill(pid := home.holder(victim), signal.SIGKILL)
            eventually(lambda pid=pid: not alive(pid) and home.holder(victim) != pid)
            pid = start(point)
            eventually(mesh.bids)
            armed.touch()
            job = despite_the_kill(lambda: mesh.submit(["sleep", "0.3"]))
            assert despite_the_kill(lambda job=job: job.wait(0.5)).state == "succeeded"
            despite_the_kill(lambda: not mesh.jobs(0))
            despite_the_kill(lambda: all(closing["state"] == "closed" for closing in mesh.close_channels()))
            armed.unlink()
            survived = alive(pid)
            despite_the_kill(mesh.bids)
            paid = sum(job["cost"] for job in mesh.jobs(1000))
            eventually(lambda paid=paid: chain.balance(net["peers"][0]["payout_address"]) == paid, 30)
            assert mesh.wallet()["balance"] == 10**9 - paid, point
            assert [
                buyer.json("receipts", "--reconcile")["reconciliation"][k] for k in ("booked", "claimed")
            ] == [paid] * 2
            eventually(
                lambda paid=paid: host.json("earnings", "--reconcile")["reconciliation"]["booked"] == paid
            )
            assert every or not survived
            if survived:
                print(f"killed the {victim} at {point} points")
                break
    for process in started:
        process.wait()
