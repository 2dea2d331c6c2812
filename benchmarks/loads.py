"""Many leases, a large market and a long past. Each part has a devnet of its own."""

import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import psutil
from ballast import add_hosts, repeat_past
from figures import HEADER, limit_row, row, timed
from support import Buyer, eventually

from meshpeer.cli.render import table
from meshpeer.sdk import Mesh

LEASES, RECORDS, JOBS = 64, 10_000, 100


@contextmanager
def alone(gpus):
    with tempfile.TemporaryDirectory(prefix="meshpeer-bench-") as scratch:
        buyer = Buyer(f"{scratch}/home")
        with buyer.devnet("--peers", "1", "--gpus", gpus), Mesh(buyer.home) as mesh:
            yield buyer, mesh


def leases():
    with alone(f"h100:{LEASES}") as (buyer, mesh):
        jobs = [mesh.submit(["sleep", "999"], budget="5") for _ in range(LEASES)]
        eventually(lambda: all(job.status()["state"] == "running" for job in jobs), 120)
        time.sleep(40)  # a young lease has more heartbeats
        provider = psutil.Process(buyer.net["peers"][0]["pid"])
        before = sum(provider.cpu_times()[:2])
        time.sleep(20)
        share = (sum(provider.cpu_times()[:2]) - before) / 20
        assert all(job.status()["state"] == "running" for job in jobs)
    yield limit_row(f"a provider with {LEASES} leases", 100 * share, "% of a core", 5)


def market():
    with alone("h100:8") as (buyer, mesh):
        mesh.run(["true"])
        mesh.stop_agent()
        add_hosts(buyer, RECORDS)
        assert len(mesh.offers()) > 0.95 * RECORDS
        for name, work in (("offers", mesh.offers), ("a whole job", partial(mesh.run, ["true"]))):
            took = statistics.median(timed(work) for _ in range(15))
            yield limit_row(f"{name} by SDK, with {RECORDS:,} records", 1000 * took, "ms", 50)


def past():
    with alone("h100:8") as (buyer, mesh):
        (host,) = buyer.hosts
        last = [mesh.run(["true"]) for _ in range(JOBS)][-1].id
        commands = {"ps": (buyer, "ps"), "status": (buyer, "status", last), "earnings": (host, "earnings")}
        commands |= {"wallet": (buyer, "wallet"), "meshpeer status": (host, "status")}

        def times():
            return {
                name: [timed(partial(who.ctl, *words)) for _ in range(16)][1:]
                for name, (who, *words) in commands.items()
            }

        few = times()
        mesh.stop_agent()
        provider = psutil.Process(buyer.net["peers"][0]["pid"])
        provider.terminate()
        eventually(lambda: not provider.is_running() or provider.status() == psutil.STATUS_ZOMBIE)
        for node in (buyer, host):
            repeat_past(node.home, 999)
        with host.spawn("run") as again:
            try:
                eventually(mesh.bids, 120)
                many = times()
            finally:
                again.terminate()
    for name in commands:
        yield row(
            f"{name}, with {1000 * JOBS:,} past jobs", many[name], few[name], f"with {JOBS}", "ms", 1000, 1.5
        )


if __name__ == "__main__":
    parts = [part for part in (leases, market, past) if part.__name__ in sys.argv or len(sys.argv) == 1]
    print(table(HEADER, [each for part in parts for each in part()]))
