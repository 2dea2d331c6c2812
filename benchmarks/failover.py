"""How soon a young job prints again, on a host new to the buyer, after its own is frozen or killed."""

import os
import signal
import tempfile
import time

from figures import row

from meshpeer.sdk import Mesh, Output
from meshpeer.sdk.home import Home
from meshpeer.simulations.devnet import Devnet

AGES_S = 0.1, 1.3, 2.7, 5.1  # a freeze just after a heartbeat takes the longest to notice


def recoveries(age_s):
    devnet = Devnet(Home())
    devnet.up(3, ["h100"], None, [])
    try:
        pids = {peer["id"]: peer["pid"] for peer in devnet.status()["peers"]}
        with Mesh() as mesh:
            job = mesh.submit(["sh", "-c", "echo up; sleep 99"])
            lines = (item for item in job.stream() if isinstance(item, Output))
            next(lines)
            for how in (signal.SIGSTOP, signal.SIGKILL):
                time.sleep(age_s)
                pid = pids[job.status()["attempts"][-1]["provider"]]
                os.kill(pid, how)
                began = time.perf_counter()
                next(lines)
                yield time.perf_counter() - began
                if how == signal.SIGSTOP:
                    os.kill(pid, signal.SIGKILL)
            job.cancel()
    finally:
        devnet.down()


def failovers():
    rounds = []
    for age_s in AGES_S:
        with tempfile.TemporaryDirectory(prefix="meshpeer-bench-") as os.environ["MESHPEER_HOME"]:
            rounds.append(list(recoveries(age_s)))
    frozen, killed = zip(*rounds, strict=True)
    for name, times, limit_s in (("frozen", frozen, 10), ("killed", killed, 5)):
        name = f"a job runs again, its host {name} (slowest {max(times):.1f} s)"
        yield row(name, times, [limit_s] * 2, "the budget", "ms", 1000, 1)


if __name__ == "__main__":
    print(*failovers(), sep=os.linesep)
