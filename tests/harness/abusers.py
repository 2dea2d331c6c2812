"""Peers that misuse a test's own provider, on loopback: abusers.py ADDRESS MESH_JSON SECONDS [KIND...]

Each kind comes from addresses of its own in 127.0.0.0/8, and every connection has a fresh identity.
"""

import itertools
import json
import os
import resource
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from ipaddress import IPv4Address

import trio
from libp2p.crypto import ed25519, x25519
from libp2p.kad_dht.pb import kademlia_pb2 as kad
from libp2p.peer.id import ID
from libp2p.pubsub.pb import rpc_pb2 as gossip_pb
from libp2p.security.noise.transport import Transport as Noise
from libp2p.utils.varint import encode_varint_prefixed

from meshpeer.peer.net import dht, multistream, muxer, sockets
from meshpeer.peer.net.connection_gater import ConnectionGater, Rules
from meshpeer.peer.net.connections import Connections
from meshpeer.peer.node.adapters import find_gpus
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import parse_endpoint
from meshpeer.protocol.codec import dump, pack
from meshpeer.protocol.errors import PeerError
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.messages import PROTOCOL, Ask, ListRecords, encode
from meshpeer.protocol.records import Machine, Need, Offer, Record
from meshpeer.protocol.signed import Mesh, seal

SOURCES_OF_KIND = 4
GOSSIP = "/meshsub/1.1.0"
OFFER = Offer(gpu=find_gpus("h100").devices[0].kind, count=8, price=10**9)


def framed(data):
    return len(data).to_bytes(4) + data


def ghost_record(mesh, identity, addrs=()):
    now_ms, machine = int(time.time() * 1000), Machine(cpus=1, ram_bytes=1, disk_bytes=1)
    fields = {"offers": (OFFER,), "machine": machine, "runtimes": ("process",), "terms": None}
    return seal(mesh, identity, Record(sequence=now_ms, expires_ms=now_ms + 600_000, addrs=addrs, **fields))


class Caller:
    def __init__(self, address, mesh, source="127.0.0.1"):
        where, _, self.victim = address.rpartition("/p2p/")
        self.endpoint, self.mesh, self.source = parse_endpoint(where), mesh, IPv4Address(source)
        assert self.endpoint.ip.is_loopback

    async def socket(self):
        return await sockets.connect(self.endpoint.ip, self.endpoint.port, (self.source, 0))

    async def connect(self, nursery, identity=None):
        identity = identity or Identity(os.urandom(32))
        keys = ed25519.create_new_key_pair(identity.seed)
        connections = Connections(
            Noise(keys, x25519.create_new_key_pair().private_key), ConnectionGater("", Rules()), nursery
        )
        connections.held_bytes = 2**40
        connection = await connections.establish(await self.socket(), self.victim)
        connection.identity, connection.keys = identity, keys
        return connection


async def opened(connection, protocol=PROTOCOL):
    await multistream.propose(stream := connection.open(), protocol)
    return stream


async def drain(stream):
    with suppress(PeerError):
        while True:
            await stream.pull(limits.MIB)


async def silent_sockets(caller, nursery):
    with closing(socket := await caller.socket()):
        while True:
            await socket.pull(100)


async def connections(caller, nursery):
    await (await caller.connect(nursery)).closed.wait()


async def churn(caller, nursery):
    await caller.connect(nursery)


async def bid_requests(caller, nursery):
    stream, ask = await opened(await caller.connect(nursery)), Ask(nonce=bytes(16), need=Need())
    nursery.start_soon(drain, stream)
    while True:
        await stream.write(framed(encode(ask)) * 500)
        await trio.lowlevel.checkpoint()
        if stream.failure or not stream._send_credit:  # it was refused
            nursery.start_soon(drain, stream := await opened(stream.muxer))


async def records(caller, nursery):
    connection, mesh = await caller.connect(nursery), caller.mesh
    request = ListRecords(mesh=mesh.id, own=ghost_record(mesh, connection.identity))
    await (pull := await opened(connection)).write(framed(encode(request)))
    stream = await opened(connection, dht.PROTOCOL)
    for _ in range(20):
        record = ghost_record(mesh, ghost := Identity(os.urandom(32)))
        put = kad.Message(type=kad.Message.PUT_VALUE, key=f"/meshpeer/{ghost.id}".encode())
        put.record.key, put.record.value = put.key, pack(record)
        await stream.write(encode_varint_prefixed(put.SerializeToString()))
    await pull.wait_for(100)
    await stream.wait_for(5000)


async def gossip(caller, nursery):
    connection, topic = await caller.connect(nursery), f"meshpeer/1/{caller.mesh.id}/h100"
    stream, origin = await opened(connection, GOSSIP), ID.from_base58(connection.identity.id).to_bytes()
    for number in itertools.count():
        record = pack(ghost_record(caller.mesh, Identity(os.urandom(32))))
        message = gossip_pb.Message(data=record, topicIDs=[topic], from_id=origin, seqno=number.to_bytes(8))
        message.signature = connection.identity.sign(b"libp2p-pubsub:" + message.SerializeToString())
        rpc = gossip_pb.RPC(publish=[message] * 20)
        rpc.subscriptions.add(topicid=topic, subscribe=number % 2)
        for _ in range(50):
            rpc.control.prune.add(topicID=os.urandom(50).hex(), backoff=2**30)
        await stream.write(encode_varint_prefixed(rpc.SerializeToString()))
        await trio.lowlevel.checkpoint()


async def slow_readers(caller, nursery):
    connection, request = await caller.connect(nursery), framed(encode(ListRecords(mesh=caller.mesh.id)))
    for _ in range(limits.STREAMS_OF_PEER - 10):
        await (await opened(connection)).write(request * 100)
    await connection.closed.wait()


async def half_open(caller, nursery):
    connection = await caller.connect(nursery)
    for number in range(2 * limits.STREAMS_OF_PEER):
        with suppress(PeerError):
            if number % 2:
                connection.open()
            else:
                await (await opened(connection)).write(framed(bytes(limits.REQUEST_BYTES))[:-1])
    await connection.closed.wait()


async def unread(caller, nursery):
    """A request that waits, with a window of data behind it."""
    connection, wait = await caller.connect(nursery), Ask(nonce=bytes(16), need=Need(), wait_ms=20_000)
    for _ in range(limits.STREAMS_OF_PEER - 10):
        with trio.move_on_after(1):
            await (await opened(connection)).write(framed(encode(wait)) + framed(b"\x90") * 50_000)
    await connection.closed.wait()


async def malformed(caller, nursery):
    connection, wide = await caller.connect(nursery), dump(("Ask", {"more": [[[]] * 4000] * 7}))
    for protocol, data in itertools.cycle(
        [
            (PROTOCOL, b"\xff" * 200_000),
            (PROTOCOL, framed(b"\x91" * 30_000)),
            (PROTOCOL, framed(wide)),
            (GOSSIP, b"\xff\xff\xff\x7f" + bytes(200_000)),
            (dht.PROTOCOL, encode_varint_prefixed(b"\x0b" * 30_000)),
        ]
    ):
        with (
            closing(stream := await opened(connection, protocol)),
            trio.move_on_after(0.05),
            suppress(PeerError),
        ):
            await stream.write(data)
            await stream.wait_for(100)
        if connection.closed.is_set():
            return


async def frames(caller, nursery):
    connection = await caller.connect(nursery)
    pings, numbers = muxer.HEADER.pack(0, muxer.PING, muxer.SYN, 0, 1) * 2000, itertools.count(101, 2)
    while True:
        opens = (
            muxer.HEADER.pack(0, muxer.WINDOW, muxer.SYN | muxer.RST, next(numbers), 0) for _ in range(500)
        )
        await connection._secured.write(pings + b"".join(opens))
        await trio.sleep(0.01)


# How many of each are at work at once, from each address.
KINDS = {
    silent_sockets: 300,
    connections: 300,
    churn: 4,
    bid_requests: 4,
    records: 2,
    gossip: 2,
    slow_readers: 4,
    half_open: 8,
    unread: 2,
    malformed: 2,
    frames: 1,
}


async def abuse(address, mesh, seconds, names):
    rounds = Counter()

    async def repeat(kind, caller):
        while True:
            rounds[kind.__name__] += 1
            async with trio.open_nursery() as nursery:
                try:
                    await kind(caller, nursery)
                except PeerError:
                    await trio.sleep(KINDS[kind] / 300)
                nursery.cancel_scope.cancel()

    with trio.move_on_after(seconds):
        async with trio.open_nursery() as nursery:
            for number, (kind, at_once) in enumerate(KINDS.items(), 1):
                for source in range(1, 1 + SOURCES_OF_KIND * (not names or kind.__name__ in names)):
                    for _ in range(at_once):
                        nursery.start_soon(repeat, kind, Caller(address, mesh, f"127.0.{number}.{source}"))
            print(flush=True)
    print(json.dumps(rounds))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    trio.run(abuse, sys.argv[1], Mesh.model_validate_json(sys.argv[2]), float(sys.argv[3]), sys.argv[4:])
