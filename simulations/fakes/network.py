"""Streams with latency, and a shared board in place of the DHT and gossip."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import trio

from meshpeer.peer.bell import Bell
from meshpeer.peer.world import RecordSink, Stream
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, PeerFault
from meshpeer.protocol.records import Contact

WINDOW_BYTES = 4 * limits.MIB
OPENING_TRIPS = 3

Wire = Callable[[str, str, bytes], Sequence[bytes]]  # sender, receiver, frame: the frames that arrive


class Ether:
    def __init__(self, latency_s: float = 0.01) -> None:
        self.latency_s = latency_s
        self.nodes: dict[str, SimNetwork] = {}
        self.records: dict[str, bytes] = {}
        self.wire: Wire = lambda sender, receiver, frame: [frame]


class SimStream:
    other: "SimStream"

    def __init__(self, node: "SimNetwork", peer: str) -> None:
        self.peer = peer
        self._node = node
        self._inbox: deque[tuple[float, bytes | None]] = deque()
        self._unread = 0
        self._closed = False
        self._changed = Bell()
        node.streams[self] = None

    def _post(self, frame: bytes | None) -> None:
        self.other._inbox.append((trio.current_time() + self._node.ether.latency_s, frame))
        self.other._unread += len(frame or b"")
        self.other._changed.ring()

    async def send(self, frames: Sequence[bytes]) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        other = self.other
        await other._changed.until(lambda: other._unread < WINDOW_BYTES or self._closed or other._closed)
        if self._closed or (other._closed and other._unread >= WINDOW_BYTES):
            raise LinkLost("the connection was lost")
        for frame in frames:
            for arriving in self._node.ether.wire(self._node.id, self.peer, frame):
                self._post(arriving)
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def receive(self) -> bytes:
        await self._changed.until(lambda: self._inbox or self._closed)
        if not self._closed:
            await trio.sleep_until(self._inbox[0][0])
        if self._closed or (frame := self._inbox[0][1]) is None:
            raise LinkLost("the connection was lost")
        if len(frame) > limits.FRAME_BYTES:
            raise PeerFault(f"a message of {len(frame)} bytes, over the limit")
        self._inbox.popleft()
        self._unread -= len(frame)
        self._changed.ring()
        return frame

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            del self._node.streams[self]
            self._post(None)
            self._changed.ring()


class SimNetwork:
    def __init__(self, ether: Ether, peer: str, nursery: trio.Nursery) -> None:
        self.id = peer
        self.ether = ether
        self.addrs: tuple[str, ...] = (f"/sim/{peer[-8:]}",)
        self.streams: dict[SimStream, None] = {}  # a dict, for its order
        self.online = True
        self._nursery = nursery
        self._handler: Callable[[Stream], Awaitable[None]] | None = None
        self._topics: Sequence[str] = ()
        self._sink: RecordSink | None = None
        ether.nodes[peer] = self

    def disconnect(self) -> None:
        self.online = False
        for stream in list(self.streams):
            stream.close()

    async def open(self, contact: Contact) -> Stream:
        await trio.sleep(2 * OPENING_TRIPS * self.ether.latency_s)
        node = self.ether.nodes.get(contact.peer)
        if not (self.online and node and node.online and node._handler):
            raise LinkLost("no answer")
        ours, theirs = SimStream(self, contact.peer), SimStream(node, self.id)
        ours.other, theirs.other = theirs, ours
        node._nursery.start_soon(node._converse, node._handler, theirs)
        return ours

    async def _converse(self, handler: Callable[[Stream], Awaitable[None]], stream: SimStream) -> None:
        try:
            await handler(stream)
        finally:
            stream.close()

    def serve(self, handler: Callable[[Stream], Awaitable[None]]) -> None:
        self._handler = handler

    async def dial_back(self, peer: str, addrs: Sequence[str]) -> bool:
        node = self.ether.nodes[peer]
        return node.online and any(addr in node.addrs for addr in addrs)

    async def subscribe(self, topics: Sequence[str], sink: RecordSink) -> None:
        self._topics, self._sink = topics, sink

    async def advertise(self, record: bytes, topics: Sequence[str]) -> None:
        await trio.sleep(self.ether.latency_s)
        if not self.online:
            return
        self.ether.records[self.id] = record
        for node in self.ether.nodes.values():
            if node.online and node._sink and any(topic in node._topics for topic in topics):
                node._sink.hear(record)

    async def search(self, known: Callable[[str], bool]) -> None:
        await trio.sleep(4 * OPENING_TRIPS * self.ether.latency_s)
        for peer, record in self.ether.records.items():
            if self.online and self._sink and not known(peer):
                self._sink.hear(record)
