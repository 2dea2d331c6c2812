"""meshctl devnet."""

import signal

import click

from meshpeer.cli.buyer.agents import require_own_agent
from meshpeer.cli.render import facts, json_option, report, table, usdc
from meshpeer.protocol.text import short_id
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json


def _devnet_text(status: Json) -> str:
    rows = [
        (
            short_id(p["id"]),
            p["pid"] or "stopped",
            f"{p['gpus']} (simulated)",
            usdc(p["price"]),
            " ".join(filter(None, (p["addrs"][0], p["x402_url"]))),
        )
        for p in status["peers"]
    ]
    chain = status["rpc_url"]
    if not status["chain_running"]:
        chain += " (stopped, and its state is lost: run `devnet down`, then `up`)"
    head = facts(("chain", chain), ("token", f"{status['token']} (play money)"))
    return f"{head}\n\n{table(('HOST', 'PID', 'GPUS', 'PRICE', 'ADDRESS'), rows)}"


@click.group()
def devnet() -> None:
    """Run a private network on this machine.

    It has simulated GPUs and play money.

    \b
      meshctl devnet up
      meshctl devnet down
    """


@devnet.command()
@click.option(
    "--peers",
    type=click.IntRange(1, 100),
    default=3,
    metavar="N",
    help="Start this many providers. Default: 3.",
)
@click.option(
    "--gpus",
    default="h100:8",
    metavar="SPEC[,SPEC]",
    help="The providers' GPUs. Each provider takes the next SPEC in turn. Default: h100:8.",
)
@click.option(
    "--runtime",
    type=click.Choice(["process", "docker"]),
    default="process",
    help="How the providers run jobs. Default: process.",
)
@click.option("--chain", metavar="RPC_URL", help="Use a running development node, such as anvil.")
@click.option(
    "--buyer",
    "buyers",
    metavar="HOME",
    multiple=True,
    help="Also fund the buyer in this home folder, and let it run jobs.",
)
@click.option(
    "--x402",
    "payers",
    metavar="ADDRESS",
    multiple=True,
    help="Also sell jobs over HTTP, and fund this payer.",
)
@json_option
def up(
    peers: int,
    gpus: str,
    runtime: str,
    chain: str | None,
    buyers: tuple[str, ...],
    payers: tuple[str, ...],
    as_json: bool,
) -> None:
    """Start a chain and providers, and join their network.

    \b
      meshctl devnet up --peers 5 --gpus h100:8,a100:2
    """
    from meshpeer.simulations.devnet import Devnet

    require_own_agent()
    # Treat SIGTERM like Ctrl-C, so that a half-built devnet is taken down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    network = Devnet(Home())
    network.up(peers, gpus.split(","), chain, [Home(buyer) for buyer in buyers], runtime, payers)
    report(as_json, network.status(), _devnet_text)


@devnet.command("status")
@json_option
def devnet_status(as_json: bool) -> None:
    """Show the chain and the providers.

    \b
      meshctl devnet status --json
    """
    from meshpeer.simulations.devnet import Devnet

    report(as_json, Devnet(Home()).status(), _devnet_text)


@devnet.command()
@json_option
def down(as_json: bool) -> None:
    """Cancel the devnet's jobs, and stop all of its processes.

    \b
      meshctl devnet down
    """
    from meshpeer.simulations.devnet import Devnet

    was_up = Devnet(Home()).down()
    report(as_json, {"stopped": was_up}, lambda _: "The devnet is down." if was_up else "No devnet was up.")
