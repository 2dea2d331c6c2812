"""How a host is placed in the network, for `meshpeer status`."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from meshpeer.peer.config.invitation import invite
from meshpeer.peer.config.settings import NetworkSettings, ProviderSettings
from meshpeer.peer.discovery.directory import Directory
from meshpeer.peer.discovery.probes import Probes, Summary, seen_at, summarise
from meshpeer.peer.net.network import Libp2pNetwork
from meshpeer.peer.net.relay import Relay
from meshpeer.protocol.addresses import is_loopback, is_public, is_public_ip, is_relayed
from meshpeer.protocol.records import Contact

OTHERS_IN_INVITATION = 2


def _describe_relay(relay: Relay) -> dict[str, Any]:
    return {
        "hosts": relay.hosts,
        "circuits": len(relay.circuits),
        "bytes": relay.carried_bytes,
        "refused": relay.refused,
        "slowed": relay.slowed,
    }


def describe_host(
    network: Libp2pNetwork, own: str, directory: Directory, settings: NetworkSettings
) -> dict[str, Any]:
    relay = network.relay
    # Other hosts are included, so that the invitation outlives this one. Only their public IP addresses
    # are given, since a stranger's DNS name could lead into the newcomer's LAN.
    known = (directory.contact(each.peer) for each in network.connections)
    public = (
        Contact(peer, tuple(filter(is_public_ip, addrs))) for peer, addrs in known if not is_relayed(addrs)
    )
    others = (contact for contact in public if contact.addrs)
    contacts = [Contact(own, network.addrs), *islice(dict.fromkeys(others), OTHERS_IN_INVITATION)]
    return network.traffic() | {
        "reachable": network.own.reachable,
        "relays": list(network.own.relays),
        "relaying": _describe_relay(relay) if relay else None,
        "closed": bool(settings.members),
        "invitation": invite(settings, contacts),
    }


def advice(network: Libp2pNetwork, settings: ProviderSettings) -> Iterator[str]:
    own, members = network.own, settings.network.members
    if own.problem:
        yield own.problem
    if own.reachable is False and network.relay:
        yield "This host cannot be called from the internet, so it is not offered as a relay. Open its port."
    hidden = own.reachable is None and not any(is_public(addr) or is_loopback(addr) for addr in network.addrs)
    if (own.reachable is False or hidden) and not own.relays:
        why = (
            f"the last relay that it tried was {own.relay_problem}"
            if own.relay_problem
            else "it has no relay"
        )
        yield (
            f"Buyers outside this LAN cannot call this host, and {why}. If they should, forward its port and "
            "set `announce`, or run `meshpeer run --relay` on a machine that they can reach."
        )
    if not (settings.sell or network.relay):
        yield "This host neither sells nor relays. Remove `sell = false`, or add `[relay]`."
    for buyer in settings.allow:
        if members and buyer not in members and not buyer.startswith("0x"):
            yield f"{buyer} is in `allow`, but cannot connect until it is in `network.members`."
    if outsider := network.connections.last_outsider:
        yield f"{outsider} was turned away, since it is not in `network.members`."


async def examine(network: Libp2pNetwork, probes: Probes, *, running: bool) -> Summary:
    """Ask other peers to call this host back, and sum up their answers for `meshpeer doctor`."""
    answers = await probes.ask()
    problem = await network.misannounced(seen_at(answers)) if answers else probes.problem
    return summarise(answers, len(network.own.relays) if running else None)._replace(problem=problem)
