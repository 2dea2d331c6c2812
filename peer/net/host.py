"""A py-libp2p host with safe settings, and dialling that tries every address."""

import ipaddress
import logging
import re
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import psutil
import trio
from libp2p import new_host
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.network.config import ConnectionConfig, RetryConfig
from libp2p.network.exceptions import SwarmException
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStoreError
from libp2p.security.noise import transport as noise
from libp2p.stream_muxer.yamux import yamux
from multiaddr import Multiaddr

from meshpeer.peer.net import transport
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.identity import Identity

log = logging.getLogger(__name__)

CONNECTIONS = 1000
DIAL_S = 5
NEXT_ADDRESS_S = 0.25
ADDRESSES_TRIED = 16


@asynccontextmanager
async def open_host(identity: Identity, listen: Sequence[str], announce: Sequence[str]) -> AsyncIterator[Any]:
    transport.install()
    keys = ed25519.create_new_key_pair(identity.seed)
    addrs = [_free(Multiaddr(addr)) for addr in listen]
    host: Any = new_host(
        key_pair=keys,
        # Noise alone: by default the library also accepts plaintext.
        sec_opt={noise.PROTOCOL_ID: noise.Transport(keys, x25519.create_new_key_pair().private_key)},
        muxer_opt={TProtocol(yamux.PROTOCOL_ID): transport.Muxer},
        transports=[transport.Tcp()],
        connection_config=ConnectionConfig(
            max_connections=CONNECTIONS, high_watermark=CONNECTIONS, min_connections=0, low_watermark=0
        ),
        addrs_factory=lambda bound: [Multiaddr(addr) for addr in announce] or _expand(bound),
        disable_identify_address_discovery=True,
    )
    swarm = host.get_network()
    swarm.set_resource_manager(None)  # its caps are below ours, and it sheds load by refusing everyone
    swarm.retry_config = RetryConfig(max_retries=0)
    swarm.auto_connector.start = trio.lowlevel.checkpoint  # or it dials every peer that it hears of
    swarm.dial_peer = Dialler(swarm).dial
    _drop_dead_arrivals(swarm)

    async def guarded(stream: Any) -> None:
        # An error in any protocol's handler would end the process.
        try:
            await host._swarm_stream_handler(stream)
        except Exception:
            log.debug("a stream handler failed", exc_info=True)
            await stream.reset()

    swarm.set_stream_handler(guarded)
    async with host.run(addrs):
        if len(host.get_transport_addrs()) < len(addrs):
            raise MeshError(f"Cannot listen on {', '.join(listen)}.")
        yield host


def _drop_dead_arrivals(swarm: Any) -> None:
    """The library lists a connection for ever if it closed while starting, so its peer seems to be up."""
    announce = swarm.notify_connected

    async def announce_if_open(connection: Any) -> None:
        if connection.is_closed:
            swarm.remove_conn(connection)
        else:
            await announce(connection)

    swarm.notify_connected = announce_if_open


def is_tcp(addr: str) -> bool:
    return re.fullmatch(r"/(ip[46]|dns[46]?)/[\w.:-]+/tcp/\d{1,5}", addr, re.ASCII) is not None


def _free(addr: Multiaddr) -> Multiaddr:
    """The library shares a busy port in silence, so try it first."""
    ip, port = _ip(addr), int(addr.value_for_protocol("tcp"))
    try:
        socket.create_server(
            (str(ip), port), family=socket.AF_INET6 if ip.version == 6 else socket.AF_INET
        ).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise MeshError(f"Cannot listen on {addr}: {cause}. Change `listen` in the config.") from None
    return addr


def _ip(addr: Multiaddr) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(str(addr).split("/")[2])


def _expand(bound: list[Multiaddr]) -> list[Multiaddr]:
    """Nobody can dial 0.0.0.0, so name the interfaces, loopback last."""
    addrs = []
    for addr in bound:
        ips = [_ip(addr)]
        if ips[0].is_unspecified:
            family = socket.AF_INET6 if ips[0].version == 6 else socket.AF_INET
            found = (
                a for interface in psutil.net_if_addrs().values() for a in interface if a.family == family
            )
            ips = sorted((ipaddress.ip_address(a.address) for a in found), key=lambda ip: ip.is_loopback)
        port = addr.value_for_protocol("tcp")
        addrs += [Multiaddr(f"/ip{ip.version}/{ip}/tcp/{port}") for ip in ips if not ip.is_link_local]
    return addrs[:ADDRESSES_TRIED]


class Dialler:
    """The library tries one address, idles 250 ms after a success, and bans a peer for 60 s on a failure."""

    def __init__(self, swarm: Any) -> None:
        self._swarm = swarm
        self._dialling: dict[ID, trio.Event] = {}

    def _connections(self, peer: ID) -> list[Any]:
        return [conn for conn in self._swarm.get_connections(peer) if not conn.muxed_conn.is_closed]

    async def dial(self, peer: ID, preferred: Sequence[str] = ()) -> list[Any]:
        while not self._connections(peer) and peer in self._dialling:
            await self._dialling[peer].wait()
        if not self._connections(peer):
            self._dialling[peer] = trio.Event()
            try:
                await self._race(peer, preferred)
            finally:
                self._dialling.pop(peer).set()
        if connections := self._connections(peer):
            return connections
        raise SwarmException(f"no address of {peer} answers")

    async def _race(self, peer: ID, preferred: Sequence[str]) -> None:
        addrs = list(preferred)
        with suppress(PeerStoreError, ValueError):
            addrs += map(str, self._swarm.peerstore.addrs(peer))
        plain = (addr.partition("/p2p/")[0] for addr in addrs)
        dialable = list(dict.fromkeys(filter(is_tcp, plain)))[:ADDRESSES_TRIED]

        async def attempt(addr: str, failed: trio.Event) -> None:
            try:
                await self._swarm.dial_addr(Multiaddr(addr), peer)
            except Exception:  # a stranger wrote the address
                failed.set()
            else:
                nursery.cancel_scope.cancel()

        with trio.move_on_after(DIAL_S):
            async with trio.open_nursery() as nursery:
                for text in dialable:
                    failed = trio.Event()
                    nursery.start_soon(attempt, text, failed)
                    with trio.move_on_after(NEXT_ADDRESS_S):
                        await failed.wait()
