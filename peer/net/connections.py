"""A node's connections: how one is set up, which to use, and which to drop when there are too many."""

import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import trio
from libp2p.peer.id import ID

from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.net import multistream, muxer
from meshpeer.peer.net.connection_gater import ConnectionGater
from meshpeer.peer.net.fair_queue import FairQueue, PeerShare
from meshpeer.peer.net.noise import BufferedPipe, NoiseConnection, Pipe, secure
from meshpeer.peer.net.sockets import Socket
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import source_of
from meshpeer.protocol.errors import LinkLost, Misdirected, PeerError, Refused
from meshpeer.protocol.text import short_id

log = logging.getLogger(__name__)

NOISE = "/noise"
CLOSED = "/meshpeer/closed"  # said in place of a muxer, so that an outsider learns why
WEIGH_EVERY_BYTES = 4 * limits.MIB


class Connection(muxer.Muxer):
    """On a socket, or else on a stream of the connection to a relay."""

    def __init__(
        self, secured: NoiseConnection, pipe: Pipe, *, caller: bool, took_on: Callable[[int], None]
    ) -> None:
        super().__init__(secured, caller=caller, took_on=took_on)
        self.socket = pipe if isinstance(pipe, Socket) else None
        self.relay = connection_of(pipe) if isinstance(pipe, muxer.Stream) else None
        self.punched = False
        self.checked_at = -math.inf  # when it was last slow to answer a ping
        self.successor: Connection | None = None
        self.reserved = False  # we have a place at this relay
        self.exec_session = False  # it has a place at ours
        self.upgrade: trio.Event | None = None  # the one try at a direct connection in its place

    @property
    def is_open(self) -> bool:
        return not self.closed.is_set() and self.wire.heard_at > self.checked_at

    @property
    def superseded(self) -> bool:
        return self.successor is not None and self.successor.is_open

    async def check(self) -> bool:
        if not await self.answers(max(0.5, 4 * self.rtt_s)):
            self.checked_at = trio.current_time()
        return self.is_open

    async def close_when_idle(self) -> None:
        """A circuit takes up a place at its relay."""
        while not self.closed.is_set():
            self.peer_share.had_priority = bool(self.peer_share.favours)
            with trio.move_on_after(limits.IDLE_CIRCUIT_S):
                await self.closed.wait()
            if not self.peer_share.had_priority:
                self.close()

    @property
    def path(self) -> str:
        if self.relay:
            return f"relayed by {short_id(self.relay.peer)}"
        return "direct, through a hole punched in NAT" if self.punched else "direct"


def connection_of(stream: muxer.Stream) -> Connection:
    assert isinstance(stream.muxer, Connection)
    return stream.muxer


class Watcher(Protocol):
    async def connected(self, connection: Connection) -> None: ...

    async def disconnected(self, connection: Connection) -> None: ...


Handler = Callable[[muxer.Stream], Awaitable[None]]


class Connections:
    def __init__(self, noise: Any, gater: ConnectionGater, nursery: trio.Nursery) -> None:
        self.gater = gater
        self.handlers: dict[str, Handler] = {}
        self.watcher: Watcher | None = None
        self.held_bytes = limits.HELD_BYTES
        self.last_outsider: str | None = None
        self._noise = noise
        self._nursery = nursery
        self._fair_queue = FairQueue()
        self._of_peer: dict[str, list[Connection]] = {}
        self._unweighed = 0
        self._heavier = Notifier()
        nursery.start_soon(self._fair_queue.run)
        nursery.start_soon(self._shed)

    def __iter__(self) -> Iterator[Connection]:
        return (each for some in self._of_peer.values() for each in some if not each.closed.is_set())

    def spawn(self, work: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """For work that a peer causes, which must never end the node."""

        async def guarded() -> None:
            try:
                await work(*arguments)
            except PeerError:
                pass
            except Exception:
                log.debug("a peer's task failed", exc_info=True)

        with suppress(RuntimeError):  # the whole network is closing
            self._nursery.start_soon(guarded)

    def best(self, peer: str) -> Connection | None:
        """A direct one if there is any, and of those the newest, since an older may have died unseen."""
        usable = [each for each in reversed(self._of_peer.get(peer, ())) if each.is_open]
        return next((each for each in usable if each.socket), usable[0] if usable else None)

    async def secure(self, pipe: Pipe, callee: str | None) -> NoiseConnection:
        """The caller closes the pipe if this fails."""
        wire = BufferedPipe(pipe, PeerShare(self._fair_queue, source_behind(pipe)))
        if not callee:
            wire.peer_share.answer_for_this_task()
            await wire.peer_share.take_turn()
        await (multistream.select(wire, NOISE) if callee else multistream.choose(wire, [NOISE]))
        secured = await secure(self._noise, wire, callee and ID.from_base58(callee))
        if callee not in (None, secured.peer):
            raise Misdirected(f"the peer at that address is {secured.peer}, not {short_id(str(callee))}")
        return secured

    async def establish(self, pipe: Pipe, callee: str | None = None) -> Connection:
        try:
            with trio.move_on_after(limits.HANDSHAKE_S):
                secured = await self.secure(pipe, callee)
                await self._agree_on_muxer(secured, caller=bool(callee))
                return self._add(Connection(secured, pipe, caller=bool(callee), took_on=self._took_on))
            raise LinkLost("the handshake was too slow")
        except BaseException:
            pipe.close()
            raise

    async def _agree_on_muxer(self, secured: NoiseConnection, *, caller: bool) -> None:
        if not self.gater.admits(secured.peer):
            self.last_outsider = secured.peer
            await secured.write(multistream.lines(multistream.HEADER, CLOSED))
            await multistream.answer_to_proposal(secured)  # closing with that unread could lose our answer
            raise Refused("it is not in `network.members`")
        if not caller:
            await multistream.choose(secured, [muxer.PROTOCOL])
            return
        await multistream.propose(secured, muxer.PROTOCOL)
        if (answer := await multistream.answer_to_proposal(secured)) == CLOSED:
            raise Refused("its network is closed, and this node's id is not among its members")
        if answer != muxer.PROTOCOL:
            raise LinkLost("it does not speak yamux")

    def _add(self, connection: Connection) -> Connection:
        alike = [each for each in self._of_peer.get(connection.peer, ()) if not each.closed.is_set()]
        if len(alike) >= limits.CONNECTIONS_OF_PEER:
            min(alike, key=lambda each: (each.peer_share.favours > 0, each.wire.heard_at)).close()
        elif len(everyone := list(self)) >= limits.CONNECTIONS:
            spare = [
                each
                for each in everyone
                if not (each.peer_share.favours or each.reserved or each.exec_session)
            ]
            if not spare:
                raise LinkLost("this node has too many connections")
            crowd = Counter(each.peer_share.source for each in spare)
            max(spare, key=lambda each: crowd[each.peer_share.source]).close()
        for older in alike:
            if connection.socket and older.relay:
                older.successor = connection
        self._of_peer.setdefault(connection.peer, []).append(connection)
        self.spawn(self._run, connection)
        return connection

    async def _run(self, connection: Connection) -> None:
        connection.peer_share.answer_for_this_task()
        carrier = connection.relay.peer_share if connection.relay else PeerShare(self._fair_queue, "")
        carrier.favours += 1  # what it carries waits its own turn
        try:
            if self.watcher:
                self.spawn(self.watcher.connected, connection)
            if connection.relay:
                self.spawn(connection.close_when_idle)
            await connection.run(lambda stream: self.spawn(self._serve, stream))
        finally:
            carrier.favours -= 1
            self._of_peer[connection.peer].remove(connection)
            if not self._of_peer[connection.peer]:
                del self._of_peer[connection.peer]
            if self.watcher:
                self.spawn(self.watcher.disconnected, connection)

    async def _serve(self, stream: muxer.Stream) -> None:
        """A handler that returns has passed the stream on, or closed it."""
        try:
            with trio.fail_after(limits.HANDSHAKE_S):
                protocol = await multistream.choose(stream, self.handlers)
            await self.handlers[protocol](stream)
        except BaseException:
            stream.close()
            raise

    def _took_on(self, size: int) -> None:
        self._unweighed += size
        if self._unweighed > WEIGH_EVERY_BYTES:
            self._heavier.notify_all()

    async def _shed(self) -> None:
        """Past the budget for bytes unread and unsent, the address that holds the most gives some up."""
        while True:
            await self._heavier.until(lambda: self._unweighed > WEIGH_EVERY_BYTES)
            self._unweighed, weights, sources = 0, {each: each.weight for each in self}, Counter[str]()
            for connection, weight in weights.items():
                sources[connection.peer_share.source] += weight
            while sources.total() > self.held_bytes:
                heaviest = max(weights, key=lambda each: (sources[each.peer_share.source], weights[each]))
                streams = sorted(heaviest.streams.values(), key=lambda stream: stream.weight)
                if heaviest.peer_share.favours and streams and streams[-1].weight > len(heaviest.wire.unsent):
                    streams[-1].close()
                else:
                    heaviest.close()
                    for stream in streams:
                        stream.close()
                sources[heaviest.peer_share.source] -= weights[heaviest] - heaviest.weight
                weights[heaviest] = heaviest.weight


def source_behind(pipe: Pipe) -> str:
    """We cannot see who is behind a relay, which limits each address itself."""
    if isinstance(pipe, Socket):
        return source_of(pipe.ip)
    assert isinstance(pipe, muxer.Stream)
    return f"through {pipe.muxer.peer_share.source}"
