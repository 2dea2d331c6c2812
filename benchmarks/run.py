"""make bench: each figure beside its yardstick, in one run, on a fresh devnet with default settings."""

import itertools
import os
import platform
import subprocess
import sys
import tempfile
import venv
from functools import partial
from pathlib import Path

from containers import container_starts
from failover import failovers
from figures import HEADER, batch, command, in_turn, row, timed
from http_sales import http_sales
from proof import proof_figures
from voucher_rates import voucher_rates
from workloads import workloads

from meshpeer.cli.render import table
from meshpeer.sdk import Mesh
from meshpeer.sdk.home import Home
from meshpeer.simulations.dev_chain import DevChain
from meshpeer.simulations.devnet import Devnet, free_ports

HERE = Path(__file__).parent
MESHCTL = str(Path(sys.executable).with_name("meshctl"))
MB = 10**6


def latencies(mesh, chain, scratch):
    # An empty environment, because the hooks of an editable install would slow the yardstick too.
    venv.create(f"{scratch}/empty", symlinks=True)

    def by_sdk():
        assert mesh.run(["echo", "hi"]).stdout == "hi\n"

    by_sdk()  # opens the channel
    block = chain.call("eth_blockNumber")
    cli, python = in_turn(
        40, command(MESHCTL, "run", "--", "echo", "hi"), command(f"{scratch}/empty/bin/python", "-c", "pass")
    )
    # In batches: a lone `echo` right after a job would be slowed by the host's clearing up.
    batches = in_turn(10, partial(batch, partial(timed, by_sdk)), partial(batch, command("echo", "hi")))
    sdk, bare = ([*itertools.chain(*side)] for side in batches)
    assert chain.call("eth_blockNumber") == block, "a warm job made a transaction"
    yield row("meshctl run -- echo hi", cli, python, "python -c pass", "ms", 1000, 12)
    yield row("the same by SDK", sdk, bare, "subprocess.run", "ms", 1000, 30)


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
                rows = [
                    *latencies(mesh, DevChain(devnet.status()["rpc_url"]), scratch),
                    *transfers(mesh, scratch),
                    *workloads(mesh),
                ]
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
