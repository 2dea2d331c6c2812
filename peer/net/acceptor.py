"""Accepting connections, with a limit on the handshakes in progress."""

import socket
from contextlib import suppress

import trio

from meshpeer.peer.net.connections import Connections, source_behind
from meshpeer.peer.net.noise import Pipe
from meshpeer.peer.net.sockets import Socket
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import plain_ip, source_of

ACCEPTED_AT_ONCE = 64


class Acceptor:
    def __init__(self, connections: Connections) -> None:
        self.called_from_outside = False
        self._connections = connections
        self._handshakes: dict[str, dict[trio.CancelScope, None]] = {}  # by source, the oldest first

    async def accept_from(self, listener: socket.socket) -> None:
        """Accept connections for ever.

        It takes many at a time, so that a flood does not keep an honest caller waiting in the kernel's queue.
        """
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(ACCEPTED_AT_ONCE):
                    raw, (host, *_) = listener.accept()
                    source = source_of(plain_ip(host))
                    if len(self._handshakes.get(source, ())) >= limits.HANDSHAKES_OF_SOURCE:
                        raw.close()
                        continue
                    with suppress(OSError):
                        self.start_handshake(Socket(raw))
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # out of descriptors
                await trio.sleep(0.1)

    def start_handshake(self, pipe: Pipe) -> None:
        """Start an incoming connection's handshake. At the limit, the busiest source loses its oldest."""
        source = source_behind(pipe)
        scope = trio.CancelScope()
        if sum(map(len, self._handshakes.values())) >= limits.HANDSHAKES:
            busiest = max(self._handshakes, key=lambda each: len(self._handshakes[each]))
            self._end_handshake(busiest, next(iter(self._handshakes[busiest])))
        self._handshakes.setdefault(source, {})[scope] = None

        async def handshake() -> None:
            try:
                with scope:
                    await self._connections.establish(pipe)
                    if isinstance(pipe, Socket) and not self._connections.gater.is_inside(pipe.ip):
                        self.called_from_outside = True
            finally:
                self._end_handshake(source, scope)

        self._connections.spawn(handshake)

    def _end_handshake(self, source: str, scope: trio.CancelScope) -> None:
        scope.cancel()
        self._handshakes.get(source, {}).pop(scope, None)
        if not self._handshakes.get(source):
            self._handshakes.pop(source, None)
