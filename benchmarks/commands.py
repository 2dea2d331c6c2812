"""Every command and route that reads, on small jobs and on large ones; and memory, against size."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from figures import timed
from loads import alone

from meshpeer.cli.render import table
from meshpeer.sdk import MeshError
from meshpeer.sdk.client import Client
from meshpeer.sdk.home import Home

MB = 10**6
WRITER = ["sh", "-c", "cd $MESH_OUTPUT; for n in $(seq $0); do echo $n >$n; done"]
OF_JOB = (
    "status {0}",
    "wait {0}",
    "logs {0}",
    "receipts {0}",
    "verify {1}/{0}.json",
    "fetch {0} --out {1}/{0}",
)
OF_BUYER = (
    "ps",
    "offers",
    "wallet",
    "channels",
    "receipts",
    "hosts",
    "token list",
    "agent status",
    "devnet status",
)
OF_HOST = "status", "earnings", "earnings --by job", "claim", "doctor"


def _ms(work):
    try:
        return f"{1000 * statistics.median(timed(work) for _ in range(3)):,.0f}"
    except MeshError:
        return "-"


def reads():
    with alone("h100:8") as (buyer, mesh), tempfile.TemporaryDirectory() as scratch:
        client, made = Client(Home(buyer.home).socket("agent")), {}

        def get(path):
            with client.open("GET", path) as response:
                while response.read(MB):
                    pass

        def ctl(who, words):
            with who.spawn(*words.split(), stdout=subprocess.DEVNULL) as process:
                process.communicate()

        for name, make in {
            "1 file": partial(mesh.run, [*WRITER, "1"]),
            "30,000 files": partial(mesh.run, [*WRITER, "30000"]),
            "3,000,000 lines": partial(mesh.run, ["seq", "3000000"]),
            "10,000 trials": partial(mesh.map, ["echo", "{n}"], {"n": range(10_000)}),
        }.items():
            made[name] = job = make().id
            Path(scratch, f"{job}.json").write_bytes(buyer.ctl("receipts", job, "--json").stdout)
        paths = client.call("GET", "/v1/openapi.json")["paths"]
        routes = [path for path, ways in paths.items() if "get" in ways and "events" not in path]
        rows = [
            (
                words.split()[0],
                *(_ms(partial(ctl, buyer, words.format(job, scratch))) for job in made.values()),
            )
            for words in OF_JOB
        ]
        for path in (path for path in routes if re.findall(r"{(\w+)", path) == ["job"]):
            rows.append((path, *(_ms(partial(get, path.format(job=job))) for job in made.values())))
        print(table(("MS, FOR A JOB OF", *made), rows), end="\n\n")
        rows = [(f"meshctl {words}", _ms(partial(ctl, buyer, words))) for words in OF_BUYER]
        rows += [(f"meshpeer {words}", _ms(partial(ctl, buyer.hosts[0], words))) for words in OF_HOST]
        rows += [(path, _ms(partial(get, path))) for path in routes if "{" not in path]
        print(table(("AFTER THOSE JOBS", "MS"), rows), end="\n\n")


def memory():
    """Each job takes a file of that size, gives it back changed, and prints it."""
    with alone("h100:8") as (buyer, mesh), tempfile.TemporaryDirectory() as scratch:
        pids, rows = (mesh.agent()["pid"], buyer.net["peers"][0]["pid"]), []
        script = "cat data; echo >>data; mv data $MESH_OUTPUT"
        for size in (20, 200, 1000):
            folder = Path(scratch, str(size))
            folder.mkdir()
            with (folder / "data").open("wb") as file:
                file.writelines(os.urandom(MB) for _ in range(size))
            words = "run", "--dir", folder, "--out", folder / "out", "sh", "-c", script
            with buyer.spawn(*words) as cli:
                cli_mb = max(_peak_mb(cli.pid) or 0 for _ in iter(partial(cli.stdout.read, MB), b""))
                cli.communicate()
            assert (folder / "out/data").stat().st_size == size * MB + 1
            rows.append((f"{size:,} MB", cli_mb, *map(_peak_mb, pids)))
        print(table(("PEAK RSS IN MB", "MESHCTL", "AGENT", "PROVIDER"), rows))


def _peak_mb(pid):
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return found and int(found[1]) * 1024 // MB


if __name__ == "__main__":
    for part in (reads, memory):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
