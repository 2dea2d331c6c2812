"""Taking calls, with a limit on the handshakes in progress."""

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
        self._greeting: dict[str, dict[trio.CancelScope, None]] = {}  # by source, the oldest first

    async def accept_from(self, listener: socket.socket) -> None:
        """Many at a time, so that a flood does not keep an honest caller in the kernel's queue."""
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(ACCEPTED_AT_ONCE):
                    raw, (host, *_) = listener.accept()
                    if len(self._greeting.get(source_of(plain_ip(host)), ())) >= limits.HANDSHAKES_OF_SOURCE:
                        raw.close()
                        continue
                    with suppress(OSError):
                        self.greet(Socket(raw))
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # out of descriptors
                await trio.sleep(0.1)

    def greet(self, pipe: Pipe) -> None:
        source, scope = source_behind(pipe), trio.CancelScope()
        if sum(map(len, self._greeting.values())) >= limits.HANDSHAKES:
            most = max(self._greeting, key=lambda each: len(self._greeting[each]))
            self._end_greeting(most, next(iter(self._greeting[most])))
        self._greeting.setdefault(source, {})[scope] = None

        async def greet() -> None:
            try:
                with scope:
                    await self._connections.establish(pipe)
                    if isinstance(pipe, Socket) and not self._connections.gater.is_inside(pipe.ip):
                        self.called_from_outside = True
            finally:
                self._end_greeting(source, scope)

        self._connections.spawn(greet)

    def _end_greeting(self, source: str, scope: trio.CancelScope) -> None:
        scope.cancel()
        self._greeting.get(source, {}).pop(scope, None)
        if not self._greeting.get(source):
            self._greeting.pop(source, None)
