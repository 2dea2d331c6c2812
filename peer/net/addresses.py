"""The addresses that a host gives for itself."""

import socket
from collections.abc import Callable, Sequence

import trio

from meshpeer.peer.net.connection_gater import ConnectionGater
from meshpeer.protocol.addresses import Endpoint, is_loopback, is_private, plain_ip

# With two relays, these addresses fill a record.
MAX_DIRECT_ADDRS = 10
MAX_ADDRS_OF_RELAY = 3
LOOK_AGAIN_S = 30


def _public_first(endpoint: Endpoint) -> tuple[bool, bool]:
    ip = endpoint.ip
    return bool(ip and is_private(ip)), bool(ip and ip.is_loopback)


class OwnAddresses:
    def __init__(
        self,
        gater: ConnectionGater,
        listeners: Sequence[socket.socket],
        announce: Sequence[str],
        changed: Callable[[], None],
    ) -> None:
        self.reachable: bool | None = None  # from the internet
        self.problem: str | None = None  # with `announce`
        self.relay_problem: str | None = None
        self.relays: dict[str, list[str]] = {}
        self.announce = announce
        self._gater = gater
        self._changed = changed
        names = (listener.getsockname() for listener in listeners)
        self._bound = [(plain_ip(host), port) for host, port, *_ in names]
        self._seen: list[str] = []
        self._listening = self.listening()

    def listening(self) -> list[Endpoint]:
        """The endpoints that we listen on. Nobody can dial 0.0.0.0, so it is replaced by each interface."""
        found = []
        for bound, port in self._bound:
            everywhere = (each.ip for each in self._gater.interfaces if each.version == bound.version)
            ips = everywhere if bound.is_unspecified else [bound]
            found += [Endpoint.at(ip, port) for ip in ips]
        found = sorted((each for each in found if each.ip and not each.ip.is_link_local), key=_public_first)
        return [each for each in found if not is_loopback(str(each))] or found

    def direct(self) -> list[str]:
        addrs = self.announce or dict.fromkeys([*self._seen, *map(str, self._listening)])
        return list(addrs)[:MAX_DIRECT_ADDRS]

    def all(self) -> tuple[str, ...]:
        return (*self.direct(), *(addr for addrs in self.relays.values() for addr in addrs))

    def found(self, reachable: bool | None, seen: list[str] | None) -> None:
        """Record what the probes found.

        `seen` is where peers reached us. Behind a forwarded port, that address is on no interface of ours.
        """
        self.reachable = reachable
        if seen is not None:
            self._seen = seen
        self._changed()

    @property
    def reachable_by_ipv4(self) -> bool:
        return (
            bool(self.reachable) and not self.problem and any(addr.startswith("/ip4/") for addr in self._seen)
        )

    def add_relay(self, peer: str, addrs: Sequence[str]) -> None:
        circuit_addrs = [f"{addr}/p2p/{peer}/p2p-circuit" for addr in dict.fromkeys(addrs)]
        self.relays[peer] = circuit_addrs[:MAX_ADDRS_OF_RELAY]
        self._changed()

    def drop_relay(self, peer: str) -> None:
        self.relays.pop(peer, None)
        self._changed()

    async def watch(self) -> None:
        while True:
            await trio.sleep(LOOK_AGAIN_S)
            listening = self.listening()
            if listening != self._listening:
                self._listening = listening
                self._changed()
