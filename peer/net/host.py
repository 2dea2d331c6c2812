"""Our connections, in the shape that libp2p's identify, ping, Kademlia and GossipSub expect of a host."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import trio
from libp2p.connection_types import ConnectionType
from libp2p.host.basic_host import BasicHost
from libp2p.host.exceptions import StreamFailure
from libp2p.identity.identify_push.identify_push import ID_PUSH
from libp2p.network.stream.exceptions import StreamEOF, StreamReset
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStore, PeerStoreError
from multiaddr import Multiaddr

from meshpeer.peer.net import multistream, muxer
from meshpeer.peer.net.connections import Connection, Connections, Handler, connection_of
from meshpeer.peer.net.dialler import Dialler
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, PeerError
from meshpeer.protocol.records import Contact

ADDRESSES_KEPT = 8
ADDRESS_BYTES = 300
PROTOCOLS_KEPT = 32
IDENTIFY_S = 1


class Peers(PeerStore):
    """A peer store of bounded size. The library's keeps all that a peer says of itself or of others."""

    def add_addrs(self, peer_id: ID, addrs: Sequence[Multiaddr], ttl: int = 0) -> None:
        short = [addr for addr in addrs[:ADDRESSES_KEPT] if len(addr.to_bytes()) <= ADDRESS_BYTES]
        super().add_addrs(peer_id, short, ttl)
        if known := self.peer_data_map.get(peer_id):
            del known.addrs[ADDRESSES_KEPT:]

    def add_protocols(self, peer_id: ID, protocols: Sequence[str]) -> None:
        super().add_protocols(peer_id, [name[:128] for name in protocols[:PROTOCOLS_KEPT]])
        self._enforce_peer_limit()

    def add_pubkey(self, peer_id: ID, pubkey: Any) -> None:
        """Store nothing, since a peer's id contains its key."""

    def _enforce_peer_limit(self) -> None:
        """Drop the oldest peers. The library would sort them all, and drop this node's own keys first."""
        while len(self.peer_data_map) > self.max_peers:
            del self.peer_data_map[next(iter(self.peer_data_map))]

    def consume_peer_record(self, envelope: Any, ttl: int) -> bool:
        """Ignore a libp2p peer record.

        Our own records do that job, and each of these that we passed on would cost a signature check.
        """
        return True


class Peer:
    """A connection, as the library sees it."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.peer_id = ID.from_base58(connection.peer)

    @property
    def muxed_conn(self) -> "Peer":
        return self

    @property
    def is_closed(self) -> bool:
        return self.connection.closed.is_set()

    def get_connection_type(self) -> ConnectionType:
        return ConnectionType.RELAYED if self.connection.relay else ConnectionType.DIRECT

    def get_transport_addresses(self) -> list[Multiaddr]:
        return []


class LibraryStream:
    """A stream, as the library sees it.

    The library's protocols read a length and then that many bytes, so the limit on one read also limits a
    message.
    """

    metric_send_channel = None

    def __init__(self, stream: muxer.Stream, protocol: str) -> None:
        self.muxed_conn = Peer(connection_of(stream))
        self._stream = stream
        self._protocol = protocol
        self._writing = trio.Lock()

    def get_protocol(self) -> str:
        return self._protocol

    def get_remote_address(self) -> tuple[str, int] | None:
        socket = self.muxed_conn.connection.socket
        return (str(socket.ip), socket.port) if socket else None

    async def read(self, n: int | None = None) -> bytes:
        if n is None or n > limits.REQUEST_BYTES:
            self._stream.close()
            raise StreamReset
        try:
            return await self._stream.read(n)
        except LinkLost:
            if self._stream.failure:
                raise StreamReset from None
            raise StreamEOF from None

    async def write(self, data: bytes) -> None:
        with trio.move_on_after(limits.REPLY_S), suppress(LinkLost):
            async with self._writing:
                await self._stream.write(data)
                return
        self._stream.close()
        raise StreamReset

    async def close_write(self) -> None:
        self._stream.finish()

    async def close(self) -> None:
        self._stream.close(muxer.FIN)

    async def reset(self) -> None:
        self._stream.close()


class Host(BasicHost):
    def __init__(self, keys: Any, connections: Connections, dialler: Dialler, addrs: Callable[[], list[str]]):
        self.contact_of: Callable[[str], Contact] = lambda peer: Contact(peer, ())
        self._connections = connections
        self._dialler = dialler
        self._addrs = addrs
        self._cached_addrs: list[str] = []
        self._cached_multiaddrs: list[Multiaddr] = []  # the same addresses, parsed
        self._keys = keys
        self._swarm: Any = Swarm(ID.from_pubkey(keys.public_key), Peers(), upgrader=cast(Any, None))
        self._swarm.notifees.clear()  # it is never run, and only lists the connections
        super().__init__(self._swarm, disable_identify_address_discovery=True)
        self.multiselect.remove_handler(ID_PUSH)
        for protocol, handler in list(self.multiselect.handlers.items()):
            self.set_stream_handler(protocol, handler)
        connections.watcher = self

    def get_public_key(self) -> Any:
        return self._keys.public_key

    def get_private_key(self) -> Any:
        return self._keys.private_key

    def get_addrs(self) -> list[Multiaddr]:
        addrs = self._addrs()
        if addrs != self._cached_addrs:
            self._cached_addrs = addrs
            self._cached_multiaddrs = []
            for addr in addrs:
                with suppress(ValueError):  # Multiaddr is stricter about names than resolvers are
                    self._cached_multiaddrs.append(Multiaddr(f"{addr}/p2p/{self.get_id()}"))
        return list(self._cached_multiaddrs)

    def offer(self, protocol: Any, handler: Handler) -> None:
        self.multiselect.add_handler(protocol, None)  # for identify to list
        self._connections.handlers[protocol] = handler

    def set_stream_handler(self, protocol_id: Any, stream_handler: Any) -> None:
        self.offer(protocol_id, partial(_handle, protocol_id, stream_handler))

    async def identified(self) -> None:
        """Wait briefly for the identify requests in progress. One is sent to each peer as it connects."""
        with trio.move_on_after(IDENTIFY_S):
            while self._identify_inflight:
                await trio.sleep(0.01)

    def protocols_of(self, peer: str) -> list[str]:
        with suppress(PeerStoreError):
            return list(self.peerstore.get_protocols(ID.from_base58(peer)))
        return []

    async def new_stream(self, peer_id: ID, protocol_ids: Sequence[str]) -> Any:
        unverified_addrs = []
        stream = None
        # The peer may be unknown. Also, a stranger's bad address makes the parser raise many kinds of error.
        with suppress(Exception):
            if not self._connections.best(str(peer_id)):
                unverified_addrs = [str(addr).rsplit("/p2p/", 1)[0] for addr in self.peerstore.addrs(peer_id)]
        try:
            with trio.fail_after(limits.HANDSHAKE_S):
                connection = await self._dialler.dial(self.contact_of(str(peer_id)), unverified_addrs)
                stream = connection.open()
                await multistream.select(stream, protocol_ids[0])
            return LibraryStream(stream, protocol_ids[0])
        except BaseException as error:
            if stream:
                stream.close()
            if isinstance(error, PeerError | trio.TooSlowError):
                raise StreamFailure(str(error)) from None
            raise

    async def connected(self, connection: Connection) -> None:
        if not connection.closed.is_set():
            peer = Peer(connection)
            self._swarm.connections.setdefault(peer.peer_id, []).append(peer)
            await self._swarm.notify_connected(peer)

    async def disconnected(self, connection: Connection) -> None:
        peer = Peer(connection)
        listed = self._swarm.connections
        listed[peer.peer_id] = [each for each in listed.get(peer.peer_id, ()) if not each.is_closed]
        if not listed[peer.peer_id]:
            del listed[peer.peer_id]
        await self._swarm._notify("disconnected", peer)


async def _handle(protocol: str, handler: Any, stream: muxer.Stream) -> None:
    await handler(LibraryStream(stream, protocol))
    stream.close(muxer.FIN)


def run_service(service: Any, connections: Connections) -> None:
    """Run one of the library's services, with a stand-in for its task manager.

    Under the library's manager, one task's error ends them all, and starting a task scans all the others.
    """
    spawn = connections.spawn
    service._manager = SimpleNamespace(
        is_running=True, run_task=spawn, run_daemon_task=spawn, wait_finished=trio.sleep_forever
    )
    spawn(service.run)
