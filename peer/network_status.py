"""How a host is placed in the network, for `meshpeer status`."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from meshpeer.peer.directory import Directory
from meshpeer.peer.invitation import invite
from meshpeer.peer.net.network import Libp2pNetwork
from meshpeer.peer.settings import NetworkSettings
from meshpeer.protocol.addresses import is_public_ip, is_relayed
from meshpeer.protocol.records import Contact

OTHERS_IN_INVITATION = 2


def describe_host(
    network: Libp2pNetwork, own: str, directory: Directory, settings: NetworkSettings
) -> dict[str, Any]:
    relay = network.relay
    # So that the invitation outlives this host. A stranger's name could lead into the newcomer's LAN.
    known = (directory.contact(each.peer) for each in network.connections)
    public = (
        Contact(peer, tuple(filter(is_public_ip, addrs))) for peer, addrs in known if not is_relayed(addrs)
    )
    others = (contact for contact in public if contact.addrs)
    contacts = [Contact(own, network.addrs), *islice(dict.fromkeys(others), OTHERS_IN_INVITATION)]
    return network.traffic() | {
        "reachable": network.own.reachable,
        "relays": list(network.own.relays),
        "relaying": relay
        and {"hosts": relay.hosts, "circuits": len(relay.circuits), "bytes": relay.carried_bytes},
        "closed": bool(settings.members),
        "invitation": invite(settings, contacts),
    }


def advice(network: Libp2pNetwork) -> Iterator[str]:
    if network.own.reachable is False and network.relay:
        yield "This host cannot be called from the internet, so it is not offered as a relay. Open its port."
    if network.own.reachable is False and not network.own.relays:
        yield (
            "Buyers on the internet cannot call this host, and no relay has taken it. "
            "Forward its port, or run `meshpeer run --relay` on a machine that they can reach."
        )
