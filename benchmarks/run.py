"""make bench: each figure beside its yardstick, in one run, on a fresh devnet with default settings."""

import itertools
import os
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from functools import partial
from pathlib import Path

from voucher_rates import voucher_rates

from meshpeer.cli.render import table
from meshpeer.sdk import Mesh
from meshpeer.sdk.home import Home
from meshpeer.simulations.dev_chain import DevChain
from meshpeer.simulations.devnet import Devnet

HERE = Path(__file__).parent
MESHCTL = str(Path(sys.executable).with_name("meshctl"))
MB = 10**6


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turn(rounds, *contenders):
    """Interleaved, so that a noisy moment hits all of them."""
    return list(zip(*([contender() for contender in contenders] for _ in range(rounds)), strict=True))


def batch(contender):
    return [contender() for _ in range(30)]


def spread(values, unit, scale):
    low, median, high = (value * scale for value in statistics.quantiles(values, n=4, method="inclusive"))
    form = ",.1f" if median < 100 else ",.0f"
    return f"{median:{form}} {unit} ({low:{form}}-{high:{form}})"


def row(name, ours, theirs, yardstick, unit, scale, target):
    ratio = statistics.median(ours) / statistics.median(theirs)
    met = ratio <= target if unit == "ms" else ratio >= target
    goal = f"{'<=' if unit == 'ms' else '>='} {target}"
    figures = spread(ours, unit, scale), yardstick, spread(theirs, unit, scale)
    return name, *figures, f"{ratio:.2f}", goal, "met" if met else "MISSED"


def command(*words):
    return partial(timed, partial(subprocess.run, words, check=True, capture_output=True))


def latencies(mesh, chain, scratch):
    # An empty environment, because the hooks of an editable install would slow the yardstick too.
    venv.create(f"{scratch}/empty", symlinks=True)

    def by_sdk():
        assert mesh.run(["echo", "hi"]).stdout == "hi\n"

    by_sdk()  # opens the channel
    block = chain.node.web3.eth.block_number
    cli, python = in_turn(
        40, command(MESHCTL, "run", "--", "echo", "hi"), command(f"{scratch}/empty/bin/python", "-c", "pass")
    )
    # In batches: a lone `echo` right after a job would be slowed by the host's clearing up.
    batches = in_turn(10, partial(batch, partial(timed, by_sdk)), partial(batch, command("echo", "hi")))
    sdk, bare = ([*itertools.chain(*side)] for side in batches)
    assert chain.node.web3.eth.block_number == block, "a warm job made a transaction"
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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with subprocess.Popen(
        [*script, "receive", str(size), port], stdout=subprocess.PIPE, text=True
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
                ]
        finally:
            devnet.down()
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}. Median (quartiles).")
    print(table(("WORK", "MESHPEER", "YARDSTICK", "", "RATIO", "TARGET", ""), [*rows, *vouchers()]))


if __name__ == "__main__":
    main()
