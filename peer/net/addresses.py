"""The addresses that a host gives for itself."""

import socket
from collections.abc import Callable, Sequence

import trio

from meshpeer.peer.net.connection_gater import ConnectionGater
from meshpeer.protocol.addresses import Endpoint, is_loopback, is_private, plain_ip

DIRECT, OF_RELAY = 10, 3  # with two relays, that fills a record
LOOK_AGAIN_S = 30


def _widest_first(endpoint: Endpoint) -> tuple[bool, bool]:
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
        self._gater, self.announce, self._changed = gater, announce, changed
        self._bound = [(plain_ip(name[0]), name[1]) for name in (each.getsockname() for each in listeners)]
        self._seen: list[str] = []
        self._listening = self.listening()

    def listening(self) -> list[Endpoint]:
        """Nobody can dial 0.0.0.0, so name the interfaces."""
        found = []
        for bound, port in self._bound:
            everywhere = (each.ip for each in self._gater.interfaces if each.version == bound.version)
            found += [Endpoint.at(ip, port) for ip in (everywhere if bound.is_unspecified else [bound])]
        found = sorted((each for each in found if each.ip and not each.ip.is_link_local), key=_widest_first)
        return [each for each in found if not is_loopback(str(each))] or found

    def direct(self) -> list[str]:
        return list(self.announce or dict.fromkeys([*self._seen, *map(str, self._listening)]))[:DIRECT]

    def all(self) -> tuple[str, ...]:
        return (*self.direct(), *(addr for addrs in self.relays.values() for addr in addrs))

    def found(self, reachable: bool | None, seen: list[str] | None) -> None:
        """`seen` is where peers reached us, which behind a forwarded port is on no interface of ours."""
        self.reachable, self._seen = reachable, self._seen if seen is None else seen
        self._changed()

    @property
    def reachable_by_ipv4(self) -> bool:
        return (
            bool(self.reachable) and not self.problem and any(addr.startswith("/ip4/") for addr in self._seen)
        )

    def add_relay(self, peer: str, addrs: Sequence[str]) -> None:
        self.relays[peer] = [f"{addr}/p2p/{peer}/p2p-circuit" for addr in dict.fromkeys(addrs)][:OF_RELAY]
        self._changed()

    def drop_relay(self, peer: str) -> None:
        self.relays.pop(peer, None)
        self._changed()

    async def watch(self) -> None:
        while True:
            await trio.sleep(LOOK_AGAIN_S)
            if (now := self.listening()) != self._listening:
                self._listening = now
                self._changed()
