"""This machine's IP addresses, each with its subnet."""

import re
import socket
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface

import psutil

from meshpeer.protocol.addresses import plain_ip

Interface = IPv4Interface | IPv6Interface


# The bridges of Docker, of our own jobs, and of other engines. No peer is behind them.
_FOR_CONTAINERS = re.compile(r"docker\w*|br-[0-9a-f]{12}|mp[0-9a-f]{10}|podman\d+|cni-?(podman)?\d+")


def own_interfaces(*, with_bridges: bool = False) -> list[Interface]:
    found = []
    for name, addresses in psutil.net_if_addrs().items():
        if _FOR_CONTAINERS.fullmatch(name) and not with_bridges:
            continue
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                ip = plain_ip(each.address)
                bits = int(ip_address(each.netmask)).bit_count() if each.netmask else ip.max_prefixlen
                found.append(ip_interface(f"{ip}/{bits}"))
    return found
