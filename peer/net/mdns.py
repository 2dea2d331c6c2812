"""Finding peers on a LAN. Hosts announce themselves, and everyone listens."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import islice

import trio
from zeroconf import IPVersion, ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf

from meshpeer.peer.net.connection_gater import ConnectionGater
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import Endpoint, plain_ip
from meshpeer.protocol.codec import digest
from meshpeer.protocol.identity import is_peer_id
from meshpeer.protocol.records import Contact

log = logging.getLogger(__name__)

LOOK_AGAIN_S = 10  # for interfaces that have come or gone
ADDRESSES_OF_NEIGHBOUR = 8


class Mdns:
    def __init__(self, own: str, mesh_id: str, gater: ConnectionGater, changed: Callable[[], None]) -> None:
        self._own = own
        self._gater = gater
        self._changed = changed
        # A service type holds 15 characters, so the network is named by its hash.
        self._service = f"_mp-{digest(mesh_id.encode()).hex()[:12]}._tcp.local."

    async def run(self, listening: Callable[[], Sequence[Endpoint]] | None) -> None:
        """Run mDNS, and restart it when the interfaces change. A host uses only those where it listens."""

        def current_endpoints() -> list[Endpoint]:
            anywhere = [Endpoint.at(interface.ip, 0) for interface in self._gater.interfaces]
            found = listening() if listening else anywhere
            return [each for each in found if each.ip and not (each.ip.is_loopback or each.ip.is_link_local)]

        while True:
            endpoints = current_endpoints()
            running = await trio.to_thread.run_sync(
                self._start, endpoints, trio.lowlevel.current_trio_token()
            )
            try:
                while current_endpoints() == endpoints:
                    await trio.sleep(LOOK_AGAIN_S)
            finally:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(running.close)

    def _start(self, endpoints: list[Endpoint], token: trio.lowlevel.TrioToken) -> ExitStack:
        """Closing the result stops the browser first, since its thread would fail in a closed Zeroconf."""

        def on_service_change(
            zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
        ) -> None:
            info = ServiceInfo(service_type, name)
            if state_change is not ServiceStateChange.Removed:
                info.request(zeroconf, 1000)
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(
                    self._update_neighbour, name.partition(".")[0], info.parsed_addresses(), info.port
                )

        hosts = list(dict.fromkeys(each.host for each in endpoints))
        running = ExitStack()
        if not hosts:
            return running
        has_ipv6 = any(":" in host for host in hosts)
        try:
            zeroconf = Zeroconf(hosts, ip_version=IPVersion.All if has_ipv6 else IPVersion.V4Only)
            running.callback(zeroconf.close)
            running.callback(ServiceBrowser(zeroconf, self._service, handlers=[on_service_change]).cancel)
            if port := endpoints[0].port:
                on_port = [each.host for each in endpoints if each.port == port]
                name = f"{self._own}.{self._service}"
                server = f"{self._own}.local."
                info = ServiceInfo(self._service, name, port, server=server, parsed_addresses=on_port)
                # A peer id is unique, so there is no need to probe for a conflict of names.
                zeroconf.register_service(info, cooperating_responders=True)
        except Exception as error:  # the node works without mDNS
            log.warning("mDNS is not working: %s", error)
        return running

    def _update_neighbour(self, peer: str, hosts: list[str], port: int | None) -> None:
        neighbours = self._gater.neighbours
        near = filter(self._gater.is_on_link, map(plain_ip, hosts))
        addrs = tuple(
            str(Endpoint.at(ip, port or 0))
            for ip in islice(near, ADDRESSES_OF_NEIGHBOUR)
            if not ip.is_loopback
        )
        neighbours.pop(peer, None)
        if addrs and port and peer != self._own and is_peer_id(peer) and len(neighbours) < limits.NEIGHBOURS:
            neighbours[peer] = Contact(peer, addrs)
            self._changed()
