"""Paid jobs on real Docker for an hour, while the faults of a host's life happen in turn.

Two hosts share one engine and one RPC node, so those faults hit both. Only the cheaper one is restarted.
"""

import itertools
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from hosts import PullingHosts
from rpc_proxy import Proxy
from site_with_docker import INTERNET, Site
from support import alive, chain_node, eventually

from meshpeer.cli.render import table

BETWEEN_FAULTS_S = 45
# A trainer as people write one: it resumes, saves at each step, and exits with 0 on SIGTERM.
TRAINER = f"""trap 'exit 0' TERM; cd $MESH_CHECKPOINT; step=$(cat step 2>/dev/null || echo 0)
while [ $step -lt 6 ]; do sleep 4 & wait; step=$((step+1)); echo $step >new; mv new step; done
wget -qO- http://{INTERNET}:8000/; echo " $step"
"""
SHORT = 'sleep 3; echo "reached 6"'


class Soak:
    def __init__(self, market, proxy):
        self.market, self.site, self.host, self.proxy = market, market.site, market.host, proxy
        self.results, self.faults = Counter(), Counter()
        self.is_over = False

    def keep_running(self, script):
        buyer = self.market.buyer
        while not self.is_over:
            job = self.market.detach("--budget", "1", script=script)
            while not (status := buyer.json("status", job))["ended_ms"]:
                time.sleep(2)
            is_right = buyer.ctl("logs", job).stdout.endswith(b"reached 6\n")
            self.results[status["state"] if is_right else f"WRONG: {status['reason']}"] += 1
            self.results["attempts beyond the first"] += max(len(status["attempts"]) - 1, 0)

    def names(self, words):
        return words in " ".join(self.host.json("status")["advice"])

    @contextmanager
    def named(self, words):
        """The block must hold the fault until `status` has named it."""
        yield lambda: eventually(lambda: self.names(words), 90, 1)
        eventually(lambda: not self.names(words), 120, 1)

    def engine_restarts(self):
        with self.named("Docker does not answer") as until_named:
            self.site.stop_engine()
            until_named()
            time.sleep(10)
            self.site.start_engine()

    def prune_runs(self):
        for _ in range(20):  # so that some fall between two jobs, when there is more to take
            self.site.docker("system", "prune", "--all", "--force")
            time.sleep(1)

    def disk_fills(self):
        with self.named("Make room") as until_named, self.site.engine_disk_filled():
            until_named()
            time.sleep(30)

    def rpc_node_limits_its_rate(self):
        with self.named("limits our rate") as until_named:
            self.proxy.meddle = lambda request: (429, {})
            until_named()
            time.sleep(20)
            self.proxy.meddle = lambda request: None

    def provider_is_upgraded(self):
        self.market.restart_provider(self.host)

    def provider_is_killed(self):
        os.kill(pid := self.host.json("status")["pid"], signal.SIGKILL)
        eventually(lambda: not alive(pid))
        time.sleep(20)
        self.market.start(self.host)

    def run(self, minutes):
        buyers = [threading.Thread(target=self.keep_running, args=[each]) for each in (TRAINER, SHORT)]
        for thread in buyers:
            thread.start()
        faults = [self.engine_restarts, self.prune_runs, self.disk_fills, self.rpc_node_limits_its_rate]
        ends_at = time.monotonic() + 60 * minutes
        try:
            for fault in itertools.cycle([*faults, self.provider_is_upgraded, self.provider_is_killed]):
                time.sleep(BETWEEN_FAULTS_S)
                if time.monotonic() > ends_at:
                    break
                fault()
                self.faults[fault.__name__.replace("_", " ")] += 1
                print(time.strftime("%X"), fault.__name__, dict(self.results), file=sys.stderr, flush=True)
            assert all(thread.is_alive() for thread in buyers)
        finally:
            self.is_over = True
        for thread in buyers:
            thread.join()

    def books(self):
        buyer = self.market.buyer
        buyer.ctl("channels", "close", "--all")
        sides = (
            buyer.json("receipts", "--reconcile"),
            *(host.json("earnings", "--reconcile") for host in buyer.hosts),
        )
        for name, side in zip(("buyer", "host 1", "host 2"), sides, strict=True):
            books = side["reconciliation"]
            yield f"{name}'s books", f"{books['booked']} booked, {books['claimed']} claimed on the chain"


def main():
    minutes = float(sys.argv[1]) if sys.argv[1:] else 60
    with (
        Site(engine_disk="1600m") as site,
        tempfile.TemporaryDirectory() as home,
        site.host.entered(),
        chain_node("anvil") as rpc,
        Proxy(rpc) as proxy,
        PullingHosts(Path(home), site, "--peers", "2", "--chain", proxy.url) as market,
    ):
        soak = Soak(market, proxy)
        soak.run(minutes)
        rows = [*soak.faults.items(), *soak.results.items(), *soak.books()]
        rows.append(("containers left", len(site.api.containers(all=True))))
        print(table(("WHAT", "RESULT"), rows))
        print(market.host.ctl("history").stdout.decode())


if __name__ == "__main__":
    main()
