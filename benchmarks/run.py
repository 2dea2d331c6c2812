"""The parts of a job, each beside its yardstick, on a fresh devnet with default settings."""

import os
import platform
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from containers import container_starts
from failover import failovers
from figures import HEADER, in_turn, row, timed
from http_sales import http_sales
from proof import proof_figures
from voucher_rates import voucher_rates
from workloads import workloads

from meshpeer.cli.render import table
from meshpeer.sdk import Mesh
from meshpeer.sdk.home import Home
from meshpeer.simulations.devnet import Devnet, free_ports

HERE = Path(__file__).parent
MB = 10**6


def upload(mesh, scratch, files, size):
    """The whole job is timed: hashing, auction, transfer, the host's copy, the run and payment."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for index in range(files):
            Path(folder, f"{index}.bin").write_bytes(os.urandom(size // files))
        os.sync()
        return size / timed(lambda: mesh.run(["true"], dir=folder))


def bare_stream(size):
    script = [sys.executable, str(HERE / "bare_stream.py")]
    listen = f"/ip4/127.0.0.1/tcp/{free_ports(1)[0]}"
    with subprocess.Popen(
        [*script, "receive", str(size), listen], stdout=subprocess.PIPE, text=True
    ) as receiver:
        try:
            address = receiver.stdout.readline().strip()
            return size / float(subprocess.check_output([*script, "send", str(size), address]))
        finally:
            receiver.kill()


def transfers(mesh, scratch):
    size = 200 * MB
    one, many, bare = in_turn(
        5,
        partial(upload, mesh, scratch, 1, size),
        partial(upload, mesh, scratch, 200, size),
        partial(bare_stream, size),
    )
    yield row("upload 200 MB, 1 file", one, bare, "bare libp2p stream", "MB/s", 1 / MB, 0.5)
    yield row("upload 200 MB, 200 files", many, bare, "bare libp2p stream", "MB/s", 1 / MB, 0.5)


def vouchers():
    for name, (ours, theirs) in voucher_rates().items():
        rates = in_turn(7, ours, theirs)
        yield row(f"vouchers {name}", *rates, "x402 SDK", "a second", 1, 4)


def main():
    with tempfile.TemporaryDirectory(prefix="meshpeer-bench-") as scratch:
        os.environ["MESHPEER_HOME"] = f"{scratch}/home"
        devnet = Devnet(Home())
        devnet.up(3, ["h100:8"], None, [])
        try:
            with Mesh() as mesh:
                mesh.run(["true"])  # opens the channel
                rows = [*transfers(mesh, scratch), *workloads(mesh)]
        finally:
            devnet.down()
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}. Median (quartiles).")
    print(
        table(
            HEADER, [*rows, *vouchers(), *proof_figures(), *container_starts(), *http_sales(), *failovers()]
        )
    )


if __name__ == "__main__":
    main()
