"""The Network interface, on libp2p."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio
from libp2p.peer.id import ID
from libp2p.tools.anyio_service import background_trio_service
from multiaddr import Multiaddr

from meshpeer.peer.net.dht import RecordDht
from meshpeer.peer.net.gossip import RecordGossip, new_router
from meshpeer.peer.net.host import is_tcp, open_host
from meshpeer.peer.net.stream import FramedStream
from meshpeer.peer.world import RecordSink, Stream
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.messages import PROTOCOL
from meshpeer.protocol.records import Contact

log = logging.getLogger(__name__)

ADDRESS_LIFE_S = 3600
DIALLED_BACK = 2


class Libp2pNetwork:
    def __init__(self, host: Any, dht: RecordDht, gossip: RecordGossip, nursery: trio.Nursery) -> None:
        self.host = host
        self.addrs = tuple(str(addr).partition("/p2p/")[0] for addr in host.get_addrs())
        self._dht = dht
        self._gossip = gossip
        self._nursery = nursery
        self._sink: RecordSink | None = None

    async def open(self, contact: Contact) -> Stream:
        peer, addrs = ID.from_base58(contact.peer), []
        for addr in filter(is_tcp, contact.addrs):
            with suppress(Exception):  # a stranger wrote it, and the parser raises many kinds
                addrs.append(Multiaddr(addr))
        try:
            await self.host.get_network().dial_peer(peer, contact.addrs)
            self.host.get_peerstore().add_addrs(peer, addrs, ADDRESS_LIFE_S)
            return FramedStream(await self.host.new_stream(peer, [PROTOCOL]), self._nursery)
        except Exception:  # the library lets many kinds through from a peer that misbehaves
            raise LinkLost(f"no answer at {', '.join(contact.addrs[:2]) or 'any known address'}") from None

    def serve(self, handler: Callable[[Stream], Awaitable[None]]) -> None:
        streams: Counter[str] = Counter()

        async def converse(stream: FramedStream, done: trio.Event) -> None:
            streams[stream.peer] += 1
            try:
                if streams[stream.peer] <= limits.STREAMS_OF_PEER:
                    await handler(stream)
            except Exception:
                log.exception("a conversation with %s failed", stream.peer)
            finally:
                streams[stream.peer] -= 1
                if not streams[stream.peer]:
                    del streams[stream.peer]
                stream.close()
                done.set()

        async def accept(raw: Any) -> None:
            # In our own nursery, so that the library cannot cancel a handler in the middle of a deal.
            done = trio.Event()
            self._nursery.start_soon(converse, FramedStream(raw, self._nursery), done)
            await done.wait()

        self.host.set_stream_handler(PROTOCOL, accept)

    async def dial_back(self, peer: str, addrs: Sequence[str]) -> bool:
        # Only at the IP address that it came from, or anyone could scan our network through us.
        connections = self.host.get_network().get_connections(ID.from_base58(peer))
        seen = {remote[0] for conn in connections if (remote := conn.muxed_conn.get_remote_address())}
        ports = {int(addr.split("/")[4]) for addr in filter(is_tcp, addrs) if addr.split("/")[2] in seen}
        for port in sorted(ports)[:DIALLED_BACK]:
            with trio.move_on_after(2), suppress(OSError):
                await (await trio.open_tcp_stream(min(seen), port)).aclose()
                return True
        return False

    async def subscribe(self, topics: Sequence[str], sink: RecordSink) -> None:
        self._sink = sink
        self._dht.judge_by(sink)
        await self._gossip.listen(topics, sink)

    async def listen(self, listening: bool) -> None:
        await self._gossip.set_listening(listening)

    async def advertise(self, record: bytes, topics: Sequence[str]) -> None:
        if topics:
            await self._gossip.publish(list(topics), record)
        await self._dht.publish(record)

    async def search(self, known: Callable[[str], bool]) -> None:
        assert self._sink, "subscribe first"
        await self._dht.search(known, self._sink)


@asynccontextmanager
async def open_network(
    identity: Identity, mesh_id: str, listen: Sequence[str] = (), announce: Sequence[str] = ()
) -> AsyncIterator[Libp2pNetwork]:
    """A node that listens also serves the DHT."""
    logging.getLogger("libp2p").setLevel(logging.CRITICAL)  # it reports every peer that leaves as an error
    async with open_host(identity, listen, announce) as host:
        dht, router = RecordDht(host, mesh_id, server=bool(listen)), new_router()
        gossip = RecordGossip(host, router)
        async with (
            background_trio_service(gossip),
            background_trio_service(router),
            background_trio_service(dht.kad),
            trio.open_nursery() as nursery,
        ):
            await gossip.wait_until_ready()
            yield Libp2pNetwork(host, dht, gossip, nursery)
            nursery.cancel_scope.cancel()
