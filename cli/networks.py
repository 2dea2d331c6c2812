"""The commands that choose a network and run the agent."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from meshpeer.cli.render import facts, json_option, note, report, table, usdc
from meshpeer.protocol.text import counted, short_id
from meshpeer.sdk import Mesh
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
    from meshpeer.simulations.devnet import enrol, switch_network

    settings = describe_network(network, peers, rpc)
    home = Home()
    switch_network(home, settings)
    buyer = enrol(home, settings)
    with Mesh() as mesh:
        mesh.offers()
        status = mesh.agent()
    report(as_json, status, _agent_text)
    note(f"a host runs your jobs once its operator adds {buyer} to `allow`")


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
    report(as_json, _STOPPED, _agent_text)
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
    chain = facts(("chain", status["rpc_url"]), ("token", f"{status['token']} (play money)"))
    return f"{chain}\n\n{table(('HOST', 'PID', 'GPUS', 'PRICE', 'ADDRESS'), rows)}"


@click.group()
def devnet() -> None:
    """A private network on this machine, with simulated GPUs and play money."""


@devnet.command()
@click.option("--peers", type=click.IntRange(1, 100), default=3, metavar="N", help="Providers. Default: 3.")
@click.option("--gpus", default="h100:8", metavar="SPEC[,SPEC]", help="Given out in turn. Default: h100:8.")
@click.option("--runtime", type=click.Choice(["process"]), default="process", expose_value=False)
@click.option("--chain", metavar="RPC_URL", help="Use a running development node, such as anvil.")
@click.option("--buyer", "buyers", metavar="HOME", multiple=True, help="Also fund and allow this home.")
@json_option
def up(peers: int, gpus: str, chain: str | None, buyers: tuple[str, ...], as_json: bool) -> None:
    """Start a chain and providers, and point this home at them."""
    from meshpeer.simulations.devnet import Devnet

    network = Devnet(Home())
    network.up(peers, gpus.split(","), chain, [Home(buyer) for buyer in buyers])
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
