"""Discovery among 60 real providers of one GPU class, of which a third are killed and replaced.

Each is a `meshpeer run` on a public address of its own. Half of the dead are silent, as after a power cut.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
from figures import limit_row, timed
from internet import Internet
from support import eventually

from meshpeer.peer.buyer.steps.auction import DEADLINE_S
from meshpeer.sdk import Mesh

PROVIDERS, REPLACED = 60, 20


def crowd():
    with Internet() as internet:
        watcher, chance = internet.buyer(internet.machine()), random.Random(1)
        allow = ("--allow", watcher.json("join", "devnet", "--no-mdns")["id"])

        def provider(gpus, *network):
            return internet.node(
                internet.machine(), *network, "--no-mdns", "--simulate", gpus, *allow
            ).start()

        def invitation():
            return chance.choice(live).status()["invitation"]

        live = [provider("h100", "devnet")]
        live[0].until()

        def grow(_):
            new = provider("h100", invitation())
            new.until()
            live.append(new)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(grow, range(PROVIDERS - 1)))
        watcher.ctl("join", invitation())
        wins_s, sees_s, auctions_s = [], [], []
        with Mesh(watcher.home) as mesh:
            for round_ in range(REPLACED):
                dead = live.pop(chance.randrange(len(live)))
                dead.kill()
                if round_ % 2:
                    internet.cut_off(dead.machine)
                # Only the newest host has this many GPUs.
                gpus = f"h100:{round_ + 2}"
                new = provider(gpus, invitation())
                new.until()
                wins_s.append(timed(partial(_run_once_offered, mesh, gpus)))
                live.append(new)
                auctions_s.append(timed(lambda: _run(mesh, "h100")))
                if round_ % 4 == 3:
                    sees_s.append(_new_buyer(internet, invitation(), {node.id for node in live}))
        time.sleep(10)
        processes = [psutil.Process(node.process.pid) for node in live]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(30)
        idle = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 30 / len(live)
        rss = max(process.memory_info().rss for process in processes)
    yield limit_row("an idle provider among them", 100 * idle, "% of a core", 0.5)
    yield limit_row("its memory", rss / 1e6, "MB", 160)
    yield limit_row("a new buyer sees all 60, slowest of 5", max(sees_s), "s", 3)
    yield limit_row("a new provider has run a job, slowest of 20", max(wins_s), "s", 3)
    yield limit_row("a job among dead hosts, slowest of 20", max(auctions_s), "s", DEADLINE_S + 0.2)


def _run(mesh, gpus):
    assert mesh.run(["true"], gpu=gpus).exit_code == 0


def _run_once_offered(mesh, gpus):
    eventually(lambda: mesh.offers(gpus))
    _run(mesh, gpus)


def _new_buyer(internet, invitation, live):
    """Time a new buyer from `meshctl join`, which starts its agent, until it sees every live host."""
    buyer = internet.buyer(internet.machine())
    began = time.perf_counter()
    buyer.ctl("join", invitation, "--no-mdns")
    with Mesh(buyer.home) as mesh:
        eventually(lambda: live <= {offer["provider"] for offer in mesh.offers()}, 120)
    return time.perf_counter() - began
