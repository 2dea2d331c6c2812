"""This machine's IP addresses, each with its subnet."""

import socket
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface

import psutil

from meshpeer.protocol.addresses import plain_ip

Interface = IPv4Interface | IPv6Interface


def own_interfaces() -> list[Interface]:
    found = []
    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                ip = plain_ip(each.address)
                bits = int(ip_address(each.netmask)).bit_count() if each.netmask else ip.max_prefixlen
                found.append(ip_interface(f"{ip}/{bits}"))
    return found
