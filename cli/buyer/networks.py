"""meshctl join, and the options that name a network, which `meshpeer init` shares."""

from typing import TYPE_CHECKING, Any

import click

from meshpeer.cli.buyer.agents import agent_text, require_own_agent
from meshpeer.cli.render import json_option, note, options, report
from meshpeer.sdk import InputError, Mesh
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json

if TYPE_CHECKING:
    from meshpeer.peer.config.settings import NetworkSettings


network_options = options(
    click.option("--peer", "peers", metavar="MULTIADDR", multiple=True, help="Any member's address."),
    click.option("--chain", metavar="NAME", help="base or base-sepolia. With no chain, jobs are free."),
    click.option("--rpc", metavar="URL", multiple=True, help="A node of the chain. Repeat it for fallbacks."),
    click.option("--token", metavar="ADDRESS", help="USDC, on a chain other than Base."),
    click.option("--member", "members", metavar="ID", multiple=True, help="Talk only to these peers."),
    click.option(
        "--mdns/--no-mdns", default=None, help="Trust peers on the LAN. Default: not on a public chain."
    ),
)


def describe_network(
    name: str,
    peers: tuple[str, ...],
    members: tuple[str, ...],
    mdns: bool | None,
    chain: str | None,
    rpc: tuple[str, ...],
    token: str | None,
) -> "NetworkSettings":
    """`name` may be an invitation. A network named after a chain is on it."""
    from meshpeer.peer.config.chains import KNOWN, check_chain, describe_chain
    from meshpeer.peer.config.invitation import read_invitation
    from meshpeer.peer.config.settings import NetworkSettings, check

    members = tuple(member for listed in members for member in listed.replace(",", " ").split())
    if name.startswith("/"):
        raise InputError("That is a peer's address. Give the network's name, and then --peer ADDRESS.")
    if invited := read_invitation(name):
        name, peers = invited.name, invited.peers + peers
        members += invited.members
        chain, rpc, token = invited.chain_options(chain, rpc, token)
    else:
        chain = chain or (name if name in KNOWN else None)
    given = {"peers": peers, "members": members} | ({} if mdns is None else {"mdns": mdns})
    fields: Json = {"name": name} | {key: value for key, value in given.items() if value != ()}
    network = check(NetworkSettings, fields)
    if not (chain or rpc):
        if token:
            raise InputError("--token needs its chain. Give --rpc URL.")
        return network
    found = describe_chain(chain, rpc, token)
    if invited and found.chain_id != invited.chain_id:
        wanted = f"is on chain {invited.chain_id}" if invited.chain_id else "is free"
        raise InputError(f"The invitation's network {wanted}, and that node is on chain {found.chain_id}.")
    network = check(NetworkSettings, fields | {"chain": found})
    check_chain(found)
    if invited and not found.is_play and found.token not in (known.token for known in KNOWN.values()):
        note(f"this network pays in the token at {found.token}, which is not one that we know as USDC")
    return network


def _rejoined(before: "NetworkSettings", given: "NetworkSettings", *, by_name: bool) -> "NetworkSettings":
    """What is not given stays. `--member` adds to the list, and an invitation replaces it."""
    changes = {key: getattr(given, key) for key in given.model_fields_set}
    if by_name and given.members:
        changes["members"] = tuple(dict.fromkeys(before.members + given.members))
    if before.chain:
        changes["chain"] = before.chain.renewed(given.chain)
    return before.model_copy(update=changes)


@click.command()
@click.argument("network")
@network_options
@json_option
def join(network: str, as_json: bool, **where: Any) -> None:
    """Buy on a network from now on. Give its name, or an invitation from `meshpeer status`.

    \b
      meshctl join meshpeer:eNqLVs...
      meshctl join my-lab          (its hosts are on this LAN)
      meshctl join my-lab --peer /ip4/192.0.2.7/tcp/4801/p2p/12D3KooW...
      meshctl join base --peer /ip4/192.0.2.7/tcp/4801/p2p/12D3KooW... --rpc URL
    """
    from meshpeer.peer.config.settings import NetworkSettings, load
    from meshpeer.peer.discovery.pull_handler import OTHER_NETWORK
    from meshpeer.peer.node.adapters import wallet_keys
    from meshpeer.simulations.devnet import enrol, switch_network

    require_own_agent()
    settings = describe_network(network, **where)
    home = Home()
    before = load(NetworkSettings, home.network_file) if home.network_file.exists() else None
    if before and before.name == settings.name:
        settings = _rejoined(before, settings, by_name=network == settings.name)
    switch_network(home, settings)
    buyer = enrol(home, settings)
    with Mesh() as mesh:
        mesh.offers()
        status = mesh.agent()
    if status and OTHER_NETWORK in (status["problem"] or ""):
        switch_network(home, before or settings)
        raise InputError(f"Not joined: {status['problem']}. Check the name and the chain.")
    report(as_json, status, agent_text)
    note(f"your id, for hosts that keep a list of buyers or members, is {buyer}")
    if not settings.chain and any(home.path.glob(f"networks/{settings.name}.*/buyer/wallet.json")):
        note(f"your wallet is on a network {settings.name} that has a chain: join with its --chain or --rpc")
    if not (settings.peers or settings.looks_on_lan or settings.mdns is False):
        note("no first contact was given: join with an invitation or --peer, or with --mdns on a trusted LAN")
    if settings.chain and not wallet_keys(home.path, settings):
        note("next, make a wallet for this network: `meshctl wallet create`, or `import`")
