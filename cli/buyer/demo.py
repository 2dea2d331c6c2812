"""`meshctl demo`: start a devnet, run one paid job on it, settle the payment, and clean up."""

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
from meshpeer.sdk import Job, Mesh, MeshError, Result
from meshpeer.sdk.home import Home


@click.command()
@click.option("--out", metavar="DIR", help="Keep the trained model and the receipts here.")
@json_option
def demo(out: str | None, as_json: bool) -> None:
    """Watch one paid job, from its auction to its settlement.

    The demo runs on a temporary devnet. It does not touch your wallet, jobs or settings.

    \b
      meshctl demo --out results
    """
    import tempfile

    from meshpeer.simulations.devnet import Devnet

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="meshpeer-demo-") as scratch:
        home = Home(scratch)
        walkthrough = Demo(
            Devnet(home), Mesh(scratch, local=True), Path(out or home.path / "results"), as_json
        )
        try:
            outcome = walkthrough.run()
        finally:
            # A Ctrl-C during the clean-up would leave the devnet's processes running.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            walkthrough.devnet.down()
    closing_note = "\nAll processes are stopped. For a devnet to run your own jobs on: meshctl devnet up"
    report(as_json, outcome, lambda _: closing_note)


class Demo:
    def __init__(self, devnet: Any, mesh: Mesh, out: Path, as_json: bool) -> None:
        self.devnet = devnet
        self._mesh = mesh
        self._out = out
        self._as_json = as_json

    def _print(self, text: str, *, step: bool = False) -> None:
        file = sys.stderr if self._as_json else sys.stdout
        click.echo(click.style(f"\n{text}", bold=True) if step else text, file)

    def run(self) -> dict[str, Any]:
        """Run the five steps, and return what `--json` prints."""
        accounts = self._start_devnet()
        before = self.devnet.balances(accounts)
        bids = self._show_bids()
        result = self._train()
        accuracy = self._show_model()
        self._verify_receipts(result.job)
        self._settle()
        after = self.devnet.balances(accounts)
        rows = [
            (name, usdc(before[name]), usdc(after[name]), usdc(after[name] - before[name]))
            for name in accounts
        ]
        self._print(table(("READ FROM THE CHAIN", "BEFORE", "AFTER", "CHANGE"), rows))
        return {"bids": bids, "job": result.status, "accuracy": accuracy, "before": before, "after": after}

    def _start_devnet(self) -> dict[str, str]:
        """Start the devnet. Return the address of the buyer and of each host, by the name to show."""
        self._print("1. Starting a chain and three providers, with simulated GPUs and play money", step=True)
        self.devnet.up(3, ["h100:8"], None, [])
        peers = self.devnet.status()["peers"]
        for peer in peers:
            self._print(f"host {short_id(peer['id'])} is process {peer['pid']}")
        accounts = {"buyer": self._mesh.wallet()["address"]}
        return accounts | {f"host {short_id(peer['id'])}": peer["payout_address"] for peer in peers}

    def _show_bids(self) -> list[dict[str, Any]]:
        self._print("2. Asking for sealed bids on one H100", step=True)
        bids = self._mesh.bids("h100")
        self._print(offers_table(bids))
        return bids

    def _train(self) -> Result:
        from importlib.resources import files

        self._print("3. Training a small neural network on the winner's CPU", step=True)
        example = str(files("meshpeer.examples") / "spirals")
        command = ["python", "train.py"]
        with self._mesh.attach(command, gpu="h100", dir=example, out=self._out, budget="0.50") as (job, log):
            show_log(log, verbose=True, stdout_fd=STDERR_FD if self._as_json else STDOUT_FD)
        result = job.wait()
        if result.state != "succeeded":
            raise MeshError(f"The demo's {summary(result)}")
        self._print(summary(result))
        return result

    def _show_model(self) -> float:
        """Describe the model that the job sent back, and return its accuracy."""
        model = (self._out / "model.json").read_bytes()
        accuracy: float = json.loads(model)["accuracy"]
        size = format_bytes(len(model))
        self._print(f"model.json is here: {size}, {accuracy:.1%} right on held-out points")
        return accuracy

    def _verify_receipts(self, job: Job) -> None:
        from meshpeer.ledger.bundle import check_bundle

        self._print("4. Verifying the receipts, offline", step=True)
        path = self._out / "receipts.json"
        path.write_text(json.dumps(job.receipts(), indent=2))
        self._print(verdict(check_bundle(path.read_bytes())))

    def _settle(self) -> None:
        self._print(
            "5. Settling: the host claims its voucher, and refunds the rest of the deposit", step=True
        )
        for closing in self._mesh.close_channels():
            if closing["error"]:
                raise MeshError(f"The channel did not close: {closing['error']}.")
