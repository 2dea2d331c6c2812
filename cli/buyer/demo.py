"""meshctl demo: a devnet, one real paid job, settlement, and clean-up."""

import json
import signal
import sys
from pathlib import Path
from typing import Any

import click

from meshpeer.cli.buyer.follow import STDERR_FD, STDOUT_FD, show_log
from meshpeer.cli.buyer.run import summary
from meshpeer.cli.buyer.verify import verdict
from meshpeer.cli.render import json_option, offers_table, report, table, usdc
from meshpeer.protocol.text import format_bytes, short_id
from meshpeer.sdk import Mesh, MeshError
from meshpeer.sdk.home import Home


@click.command()
@click.option("--out", metavar="DIR", help="Keep the trained model and the receipts here.")
@json_option
def demo(out: str | None, as_json: bool) -> None:
    """See one paid job from auction to settlement. It touches nothing of yours.

    \b
      meshctl demo --out results
    """
    import tempfile

    from meshpeer.simulations.devnet import Devnet

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="meshpeer-demo-") as scratch:
        home = Home(scratch)
        tour = Tour(Devnet(home), Mesh(scratch, local=True), Path(out or home.path / "results"), as_json)
        try:
            outcome = tour.run()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # an impatient Ctrl-C would strand the processes
            tour.devnet.down()
    closing_note = "\nAll processes are stopped. For a devnet to run your own jobs on: meshctl devnet up"
    report(as_json, outcome, lambda _: closing_note)


class Tour:
    def __init__(self, devnet: Any, mesh: Mesh, out: Path, as_json: bool) -> None:
        self.devnet = devnet
        self._mesh = mesh
        self._out = out
        self._as_json = as_json

    def _say(self, text: str, *, step: bool = False) -> None:
        file = sys.stderr if self._as_json else sys.stdout
        click.echo(click.style(f"\n{text}", bold=True) if step else text, file)

    def run(self) -> dict[str, Any]:
        from importlib.resources import files

        from meshpeer.ledger.bundle import check_bundle

        mesh, out = self._mesh, self._out
        self._say("1. Starting a chain and three providers, with simulated GPUs and play money", step=True)
        self.devnet.up(3, ["h100:8"], None, [])
        network = self.devnet.status()
        for peer in network["peers"]:
            self._say(f"host {short_id(peer['id'])} is process {peer['pid']}")
        owners = {"buyer": mesh.wallet()["address"]}
        owners |= {f"host {short_id(peer['id'])}": peer["payout_address"] for peer in network["peers"]}
        before = self.devnet.balances(owners)

        self._say("2. Asking for sealed bids on one H100", step=True)
        bids = mesh.bids("h100")
        self._say(offers_table(bids))

        self._say("3. Training a small neural network on the winner's CPU", step=True)
        example = str(files("meshpeer.examples") / "spirals")
        with mesh.attach(["python", "train.py"], gpu="h100", dir=example, out=out, budget="0.50") as (
            job,
            log,
        ):
            show_log(log, news=True, stdout_fd=STDERR_FD if self._as_json else STDOUT_FD)
        result = job.wait()
        if result.state != "succeeded":
            raise MeshError(f"The demo's {summary(result)}")
        self._say(summary(result))
        model = (out / "model.json").read_bytes()
        accuracy = json.loads(model)["accuracy"]
        self._say(f"model.json is here: {format_bytes(len(model))}, {accuracy:.1%} right on held-out points")

        self._say("4. Verifying the receipts, offline", step=True)
        (out / "receipts.json").write_text(json.dumps(job.receipts(), indent=2))
        self._say(verdict(check_bundle((out / "receipts.json").read_bytes())))

        self._say("5. Settling: the host claims its voucher, and refunds the rest of the deposit", step=True)
        for closing in mesh.close_channels():
            if closing["error"]:
                raise MeshError(f"The channel did not close: {closing['error']}.")
        after = self.devnet.balances(owners)
        rows = [
            (name, usdc(before[name]), usdc(after[name]), usdc(after[name] - before[name])) for name in owners
        ]
        self._say(table(("READ FROM THE CHAIN", "BEFORE", "AFTER", "CHANGE"), rows))
        return {"bids": bids, "job": result.status, "accuracy": accuracy, "before": before, "after": after}
