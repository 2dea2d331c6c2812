"""Records in the Kademlia DHT: each under its provider's id, with index keys that list the providers."""

import hashlib
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio
from libp2p.kad_dht import common, kad_dht, peer_routing, provider_store, value_store
from libp2p.kad_dht.utils import sort_peer_ids_by_distance
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.records.validator import Validator

from meshpeer.peer.interfaces.network import RecordSink
from meshpeer.protocol import limits
from meshpeer.protocol.errors import PeerFault

PROTOCOL = "/meshpeer/kad/1.0.0"
QUERY_S = 2  # the library waits 10 s for each silent peer
# A key holds 20 providers and turns newcomers away for 48 h, so the index is split by id and by time.
SHARDS = 4
EPOCH_S = 3600
PEERS_ASKED = 4
VALUES_KEPT = 1000


def install() -> None:
    """Give the library's Kademlia our protocol id and timeout.

    The library ignores `protocol_prefix`, and would otherwise join any IPFS DHT that it meets.
    """
    for module in (common, kad_dht, peer_routing, provider_store, value_store):
        vars(module).update(PROTOCOL_ID=PROTOCOL, QUERY_TIMEOUT=QUERY_S)


def _record_key(peer: str) -> str:
    return f"/meshpeer/{peer}"


class RecordValidator(Validator):
    def __init__(self, sink: RecordSink) -> None:
        self._sink = sink

    def validate(self, key: str, value: bytes) -> None:
        if key != _record_key(self._sink.inspect(value)[0]):
            raise PeerFault("a record under another provider's key")

    def select(self, key: str, values: list[bytes]) -> int:
        def sequence(index: int) -> int:
            try:
                return self._sink.inspect(values[index])[1]
            except PeerFault:
                return -1  # it expired while it was stored

        return max(range(len(values)), key=sequence)


class RecordDht:
    def __init__(self, host: Any, mesh_id: str, *, server: bool) -> None:
        install()
        mode = kad_dht.DHTMode.SERVER if server else kad_dht.DHTMode.CLIENT
        self.kad: Any = kad_dht.KadDHT(host, mode, strict_validation=True)
        # The library refuses all requests beyond 12 at once. Our own limits on streams are fairer.
        self.kad._inbound_limiter.total_tokens = math.inf
        vars(self.kad.value_store)["put_record"] = self._store
        self._add_provider = self.kad.provider_store.add_provider
        vars(self.kad.provider_store)["add_provider"] = self._add_provider_if_current
        self._host = host
        self._mesh_id = mesh_id
        routing: Any = self.kad.peer_routing
        self._walk = routing.find_closest_peers_network
        routing.find_closest_peers_network = self._closest

    async def _closest(self, key: bytes, count: int = common.BUCKET_SIZE) -> list[ID]:
        """Find the connected DHT servers that are closest to a key.

        The library's walk also returns clients and dead peers, which can crowd out all the live ones.
        """
        await self._walk(key, count)
        serving = filter(self.kad.routing_table.peer_in_table, self._host.get_connected_peers())
        return sort_peer_ids_by_distance(key, list(serving))[:count]

    def _store(self, key: bytes, record: Any) -> None:
        """Store a record without the library's signature, which a stranger could pad.

        The record's value has a signature of its own.
        """
        store = self.kad.value_store.store
        store.pop(key, None)
        bare = type(record)(key=key, value=record.value, timeReceived=record.timeReceived)
        store[key] = bare, time.time() + limits.RECORD_LIFE_MS / 1000
        if len(store) > VALUES_KEPT:
            del store[next(iter(store))]

    def _add_provider_if_current(self, key: bytes, provider: PeerInfo) -> None:
        """List a provider if the index key is current, and drop old keys.

        The library would keep any key for two days.
        """
        epoch = int(time.time()) // EPOCH_S
        index = self.kad.provider_store.providers
        current = {self._index_key(epoch + step, shard) for step in range(-2, 3) for shard in range(SHARDS)}
        for old in index.keys() - current:
            del index[old]
        if key in current:
            self._add_provider(key, PeerInfo(provider.peer_id, []))

    def validate_with(self, sink: RecordSink) -> None:
        self.kad.register_validator("meshpeer", RecordValidator(sink))

    def _index_key(self, epoch: int, shard: int) -> bytes:
        return b"\x12\x20" + hashlib.sha256(f"{self._mesh_id}/{epoch}/{shard}".encode()).digest()

    async def _fill_routing_table(self) -> None:
        """Add the connected peers to the routing table, which connecting alone does not do."""
        await self._host.identified()
        for peer in self._host.get_connected_peers():
            await self.kad.add_peer(peer)

    async def publish(self, record: bytes) -> None:
        own = self._host.get_id()
        await self._fill_routing_table()
        with suppress(PeerFault, ValueError):  # overtaken by a newer record
            await self.kad.put_value(_record_key(str(own)), record)
        index = self.kad.provider_store
        epoch = int(time.time()) // EPOCH_S
        shard = own.to_bytes()[-1] % SHARDS
        await index.provide(self._index_key(epoch, shard))
        index.providing_keys.clear()  # or the library would renew old epochs for ever

    async def search(self, known: Callable[[str], bool], sink: RecordSink) -> None:
        """Read the index, and pass the records of unknown providers to the sink as they arrive.

        It asks peers directly, because the library's reads answer from its cache, and only when all have
        ended.
        """
        await self._fill_routing_table()
        seen = {self._host.get_id()}
        lookups = trio.CapacityLimiter(common.ALPHA)

        async def read_index(key: bytes) -> None:
            async def ask(peer: ID) -> None:
                providers, _ = await self.kad.provider_store._get_providers_from_peer_with_closers(peer, key)
                for provider in providers[: common.BUCKET_SIZE]:
                    if provider.peer_id not in seen and not known(str(provider.peer_id)):
                        seen.add(provider.peer_id)
                        nursery.start_soon(read_record, provider.peer_id)

            await self._ask_closest(key, ask)

        async def read_record(provider: ID) -> None:
            key = _record_key(str(provider)).encode()

            async def ask(peer: ID) -> None:
                if value := await self.kad.value_store._get_from_peer(peer, key):
                    sink.receive_record(value)

            async with lookups:
                await self._ask_closest(key, ask)

        epoch = int(time.time()) // EPOCH_S
        async with trio.open_nursery() as nursery:
            for recent in (epoch, epoch - 1):
                for shard in range(SHARDS):
                    nursery.start_soon(read_index, self._index_key(recent, shard))

    async def _ask_closest(self, key: bytes, ask: Callable[[ID], Awaitable[None]]) -> None:
        closest = await self._closest(key)
        with trio.move_on_after(QUERY_S):
            async with trio.open_nursery() as nursery:
                for peer in closest[:PEERS_ASKED]:
                    nursery.start_soon(ask, peer)
