"""The commands that choose a network and run the agent."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from meshpeer.cli.render import facts, json_option, note, report, table, usdc
from meshpeer.protocol.text import counted, short_id
from meshpeer.sdk import InputError, Mesh
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json

if TYPE_CHECKING:
    from meshpeer.peer.settings import NetworkSettings

F = TypeVar("F", bound=Callable[..., Any])


def network_options(command: F) -> F:
    peer = click.option("--peer", "peers", metavar="MULTIADDR", multiple=True, help="Any member's address.")
    return peer(
        click.option("--rpc", metavar="URL", help="The network's chain. Without one, jobs are free.")(command)
    )


def describe_network(name: str, peers: tuple[str, ...], rpc: str | None) -> "NetworkSettings":
    from meshpeer.peer.settings import NetworkSettings, check
    from meshpeer.simulations.dev_chain import DevChain

    network = check(NetworkSettings, {"name": name, "peers": peers})
    return network.model_copy(update={"chain": DevChain(rpc).settings()}) if rpc else network


@click.command()
@click.argument("network")
@network_options
@json_option
def join(network: str, peers: tuple[str, ...], rpc: str | None, as_json: bool) -> None:
    """Buy on a network from now on.

    \b
      meshctl join my-lab --peer /ip4/192.0.2.7/tcp/4801/p2p/12D3KooW...
    """
    from meshpeer.peer.discovery import OTHER_NETWORK
    from meshpeer.peer.settings import NetworkSettings, load
    from meshpeer.simulations.devnet import enrol, switch_network

    settings = describe_network(network, peers, rpc)
    home = Home()
    before = load(NetworkSettings, home.network_file) if home.network_file.exists() else None
    switch_network(home, settings)
    buyer = enrol(home, settings)
    with Mesh() as mesh:
        mesh.offers()
        status = mesh.agent()
    if status and OTHER_NETWORK in (status["problem"] or ""):
        switch_network(home, before or settings)
        raise InputError(f"Not joined: {status['problem']}. Check the name, and --rpc.")
    report(as_json, status, _agent_text)
    note(f"your id, for hosts that keep an allow list, is {buyer}")


def _agent_text(status: Json) -> str:
    if not status["running"]:
        return "The agent is not running."
    return facts(*((key.replace("_", " "), value) for key, value in status.items() if key != "running"))


_STOPPED = {"running": False, "id": None, "pid": None}


@click.group()
def agent() -> None:
    """The background process that owns your jobs. Any command starts it."""


@agent.command("start")
@json_option
def start_agent(as_json: bool) -> None:
    """Start the agent."""
    with Mesh() as mesh:
        report(as_json, mesh.agent(), _agent_text)


@agent.command("status")
@json_option
def agent_status(as_json: bool) -> int:
    """Show the agent. Exits 1 if it is not running."""
    with Mesh() as mesh:
        status = mesh.agent(start=False)
    report(as_json, status or _STOPPED, _agent_text)
    return 0 if status else 1


@agent.command("stop")
@json_option
def stop_agent(as_json: bool) -> None:
    """Stop the agent. Hosts freeze its jobs, and hold them for five minutes."""
    with Mesh() as mesh:
        last = mesh.stop_agent()
    report(as_json, _STOPPED, lambda _: "The agent has stopped." if last else "The agent was not running.")
    if last and last["live_jobs"]:
        note(f"{counted(last['live_jobs'], 'job')} unfinished: start the agent within 5 minutes to go on")


def _devnet_text(status: Json) -> str:
    rows = [
        (
            short_id(p["id"]),
            p["pid"] or "stopped",
            f"{p['gpus']} (simulated)",
            usdc(p["price"]),
            p["addrs"][0],
        )
        for p in status["peers"]
    ]
    lost = (
        "" if status["chain_running"] else " (stopped, and its state is lost: run `devnet down`, then `up`)"
    )
    chain = facts(("chain", status["rpc_url"] + lost), ("token", f"{status['token']} (play money)"))
    return f"{chain}\n\n{table(('HOST', 'PID', 'GPUS', 'PRICE', 'ADDRESS'), rows)}"


@click.group()
def devnet() -> None:
    """A private network on this machine, with simulated GPUs and play money."""


@devnet.command()
@click.option("--peers", type=click.IntRange(1, 100), default=3, metavar="N", help="Providers. Default: 3.")
@click.option("--gpus", default="h100:8", metavar="SPEC[,SPEC]", help="Given out in turn. Default: h100:8.")
@click.option(
    "--runtime", type=click.Choice(["process", "docker"]), default="process", help="Default: process."
)
@click.option("--chain", metavar="RPC_URL", help="Use a running development node, such as anvil.")
@click.option("--buyer", "buyers", metavar="HOME", multiple=True, help="Also fund and allow this home.")
@json_option
def up(
    peers: int, gpus: str, runtime: str, chain: str | None, buyers: tuple[str, ...], as_json: bool
) -> None:
    """Start a chain and providers, and point this home at them."""
    from meshpeer.simulations.devnet import Devnet

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a half-built devnet is taken down
    network = Devnet(Home())
    network.up(peers, gpus.split(","), chain, [Home(buyer) for buyer in buyers], runtime)
    report(as_json, network.status(), _devnet_text)


@devnet.command("status")
@json_option
def devnet_status(as_json: bool) -> None:
    """Show the chain and the providers."""
    from meshpeer.simulations.devnet import Devnet

    report(as_json, Devnet(Home()).status(), _devnet_text)


@devnet.command()
@json_option
def down(as_json: bool) -> None:
    """Cancel the devnet's jobs, and stop all of its processes."""
    from meshpeer.simulations.devnet import Devnet

    was_up = Devnet(Home()).down()
    report(as_json, {"stopped": was_up}, lambda _: "The devnet is down." if was_up else "No devnet was up.")
