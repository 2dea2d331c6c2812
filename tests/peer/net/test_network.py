"""One contract for the fake network and libp2p; then one test for each of libp2p's traps."""

import os
import socket
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
from libp2p import new_host
from libp2p.crypto import x25519
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.exceptions import BaseLibp2pError
from libp2p.io.utils import read_exactly
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.pubsub.pb import rpc_pb2
from libp2p.security.insecure.transport import PLAINTEXT_PROTOCOL_ID, InsecureTransport
from libp2p.security.noise import transport as noise
from libp2p.utils.varint import encode_varint_prefixed
from loopback import echo, ping, start, until
from multiaddr import Multiaddr

from meshpeer.peer.net import dht, network
from meshpeer.peer.net.network import Setup, open_network
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, Refused
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.messages import PROTOCOL
from meshpeer.protocol.records import Contact
from meshpeer.simulations.fakes.network import SimNetwork, SimTransport


@pytest.fixture
async def real(nursery):
    return partial(start, nursery, open_network)


@pytest.fixture(params=["fake", "libp2p"])
async def node(request, nursery):
    transport = SimTransport(0.001)

    @asynccontextmanager
    async def open_fake(identity, mesh, listen):
        yield (network := SimNetwork(transport, identity.id, nursery))
        network.disconnect()

    return partial(start, nursery, open_fake if request.param == "fake" else open_network)


async def test_frames_arrive_whole_in_order_and_from_a_known_peer(node):
    peers = []
    a, b = await node(listen=None), await node(handler=lambda s: peers.append(s.peer) or echo(s))
    stream, frames = await a.open(b.contact), [b"", b"x", os.urandom(limits.FRAME_BYTES), b"y"]
    stream.set_priority(True)
    await stream.send(frames)
    assert [await stream.receive() for _ in frames] == frames
    assert (stream.peer, peers) == (b.identity.id, [a.identity.id])


async def test_an_oversized_frame_is_the_peers_fault(node, nursery):
    stream = await ping(await node(), await node())
    nursery.start_soon(stream.send, [bytes(limits.FRAME_BYTES + 1)])
    assert b"over the limit" in await stream.receive()


async def test_a_peer_that_leaves_is_a_lost_link_and_may_return_at_once(node):
    a, b = await node(), await node()
    stream = await ping(a, b)
    await b.stop()
    with pytest.raises(LinkLost):
        await stream.receive()
    with pytest.raises(LinkLost):
        await a.open(b.contact)
    await ping(a, await node(identity=b.identity))


async def test_closing_wakes_both_readers(node, nursery):
    ended = []

    async def read(stream):
        await echo(stream)
        ended.append(stream)

    nursery.start_soon(read, stream := await ping(await node(), await node(handler=read)))
    await trio.sleep(0.05)
    stream.close()
    await until(lambda: len(ended) == 2)


async def test_gossip_reaches_a_subscriber_through_another(node):
    a, hub, b, deaf = await node(), await node(), await node(listen=None), await node(topics=("t4",))
    for spoke in (a, b, deaf):
        await ping(spoke, hub)
    await a.advertise(a.record(1), ["h100"])
    await until(lambda: a.record(1) in b.board.heard)
    assert deaf.board.heard == set()


async def test_a_node_that_stops_listening_still_publishes_and_can_listen_again(node):
    a, hub = await node(), await node()
    await ping(a, hub)
    await a.listen(False)
    await a.advertise(a.record(1), ["h100"])
    await until(lambda: a.record(1) in hub.board.heard)
    await a.listen(True)
    for sequence in range(20):  # until the hub has heard of the subscription
        await hub.advertise(hub.record(sequence), ["h100"])
        await trio.sleep(0.1)
        if hub.record(sequence) in a.board.heard:
            return
    pytest.fail("it never heard again")


async def test_the_dht_gives_a_latecomer_the_newest_record_of_everyone(node):
    first, *others = providers = [await node() for _ in range(4)]
    for provider in others:
        await ping(provider, first)
    for sequence in (1, 2):
        for provider in providers:
            await provider.advertise(provider.record(sequence), [])
    late = await node(listen=None)
    await ping(late, others[-1])
    await first.stop()
    await late.search(lambda peer: peer == others[-1].identity.id)
    assert late.board.heard == {provider.record(2) for provider in providers[:-1]}


async def test_a_peer_is_dialled_back_only_where_it_listens(node):
    a, b, hidden = await node(), await node(), await node(listen=None)
    await ping(a, b)
    await ping(hidden, b)
    assert await b.dial_back(a.identity.id, a.addrs)
    assert not await b.dial_back(hidden.identity.id, ["/ip4/127.0.0.1/tcp/1"])
    assert not await b.dial_back(a.identity.id, b.addrs)  # the port is open, and another peer's


async def test_errors_in_handlers_leave_the_node_running(real):
    async def crash(stream):
        raise RuntimeError("a bug")

    server, client = await real(handler=crash), await real()
    with pytest.raises(LinkLost):
        await ping(client, server)
    bad_key = rpc_pb2.Message(from_id=b"x", seqno=b"1", topicIDs=["h100"], signature=b"x", key=b"\xff\xff")
    for protocol, data in [
        ("/meshsub/1.1.0", b"\xff" * 9),
        ("/meshsub/1.1.0", rpc_pb2.RPC(publish=[bad_key]).SerializeToString()),
        (dht.PROTOCOL, b"\xff" * 9),
    ]:
        stream = await client.host.new_stream(server.host.get_id(), [protocol])
        await stream.write(encode_varint_prefixed(data))
    server.serve(echo)
    await ping(fresh := await real(), server)
    await fresh.advertise(fresh.record(1), ["h100"])
    await until(lambda: server.board.heard)


async def test_plaintext_is_refused(real):
    server, keys = await real(), create_new_key_pair()
    plain = new_host(key_pair=keys, sec_opt={PLAINTEXT_PROTOCOL_ID: InsecureTransport(keys)})
    async with plain.run([]):
        with pytest.raises(BaseLibp2pError):
            await plain.connect(info_from_p2p_addr(Multiaddr(f"{server.addrs[0]}/p2p/{server.identity.id}")))


async def test_a_slow_reader_only_slows_the_writer(real):
    async def doze(stream):
        stream.set_priority(True)
        await trio.sleep(5.5)
        sizes = [len(await stream.receive()) for _ in range(8)]
        await stream.send([str(sum(sizes)).encode()])
        await echo(stream)

    stream = await (await real()).open((await real(handler=doze)).contact)
    await stream.send([bytes(10**6)] * 8)
    assert await stream.receive() == b"8000000"


async def test_a_cancelled_write_leaves_the_connection_sound(real):
    a, b = await real(), await real()
    bystander = await ping(a, b)
    for attempt in range(20):
        stream = await ping(a, b)
        with trio.move_on_after(attempt / 10_000):
            await stream.send([bytes(10**6)] * 4)
        stream.close()
    await bystander.send([b"still here"])
    assert await bystander.receive() == b"still here"


async def test_every_address_is_tried_and_an_impostor_is_not_believed(real):
    a, b, impostor = await real(), await real(), await real()
    with pytest.raises(LinkLost):
        await a.open(Contact(b.identity.id, impostor.addrs))
    b.contact = Contact(
        b.identity.id,
        (
            "/nonsense",
            "/unix/p2p/x",
            "/ip4/999.0.0.1/tcp/1",
            "/ip4/127.0.0.1/tcp/1",
            *impostor.addrs,
            *b.addrs,
        ),
    )
    await ping(a, b)


async def test_a_busy_port_is_an_error():
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken,
        pytest.raises(MeshError, match="in use"),
    ):
        async with open_network(
            Identity(bytes(32)), "lab", Setup([f"/ip4/127.0.0.1/tcp/{taken.getsockname()[1]}"])
        ):
            pass


async def test_the_dht_is_our_own_and_takes_only_sound_newer_records(real):
    server, peer, agent = await real(), await real(), await real(listen=None)
    await ping(peer, server)
    await ping(agent, server)
    await agent.search(lambda peer: False)
    assert not any("/ipfs/kad" in str(protocol) for protocol in server.host.get_mux().get_protocols())
    assert not server.dht.kad.routing_table.peer_in_table(agent.host.get_id())
    store, key = peer.dht.kad.value_store, f"/meshpeer/{peer.identity.id}".encode()
    for name, value, taken in [
        (key, peer.record(5), True),
        (key, peer.record(4), False),
        (key, b"garbage", False),
        (key, server.record(9), False),
        (b"/other/key", peer.record(9), False),
    ]:
        assert await store._store_at_peer(server.host.get_id(), name, value) == taken
    assert server.dht.kad.value_store.get(key).value == peer.record(5)


async def test_the_index_holds_more_than_twenty_providers_and_forgets_old_epochs(real, monkeypatch):
    server, late = await real(), await real(listen=None)
    expected, index = set(), server.dht.kad.provider_store
    for number in range(24):
        provider = await real(identity=Identity(bytes([number]) * 32), topics=())
        await ping(provider, server)
        await provider.advertise(provider.record(1), [])
        await until(lambda: index.size() > number)  # noqa: B023
        await provider.stop()
        expected.add(provider.record(1))
    await ping(late, server)
    await late.search(lambda peer: False)
    assert late.board.heard == expected
    late.board.heard.clear()
    monkeypatch.setattr(dht, "EPOCH_S", 7)
    await late.search(lambda peer: False)
    assert late.board.heard == set()


async def test_gossip_sent_just_before_the_mesh_forms_arrives(real):
    a, b = await real(), await real()
    await ping(a, b)
    meshes = [node.gossip.router.mesh["h100"] for node in (a, b)]
    await until(lambda: all(meshes))
    await trio.sleep(0.2)  # for what the library sends to a new subscriber
    for mesh in meshes:
        mesh.clear()
    await a.gossip.publish("h100", a.record(1))
    await until(lambda: b.board.heard, 5)


async def test_a_burst_of_gossip_is_not_dropped(real):
    a, hub, b = await real(), await real(), await real()
    await ping(a, hub)
    await ping(b, hub)
    await a.advertise(a.record(0), ["h100"])
    await until(
        lambda: b.board.heard and a.gossip.router.mesh["h100"] and len(hub.gossip.router.mesh["h100"]) == 2
    )
    for sequence in range(1, 60):
        await a.gossip.publish("h100", a.record(sequence))
    await until(lambda: len(b.board.heard) == 60)


async def test_an_unmodified_host_of_the_library_gets_its_data_through_our_muxer(real):
    server, keys, data = await real(), create_new_key_pair(), os.urandom(10**6)
    inventory = new_host(
        key_pair=keys,
        sec_opt={noise.PROTOCOL_ID: noise.Transport(keys, x25519.create_new_key_pair().private_key)},
    )
    async with inventory.run([]):
        await inventory.connect(info_from_p2p_addr(Multiaddr(f"{server.addrs[0]}/p2p/{server.identity.id}")))
        stream = await inventory.new_stream(server.host.get_id(), [PROTOCOL])
        await stream.write(framed := len(data).to_bytes(4) + data)
        assert await read_exactly(stream, len(framed), retry_count=10**4) == framed


@pytest.mark.parametrize(("theirs", "advice"), [(2, "upgrade that host"), (9, "upgrade meshpeer here")])
async def test_another_version_is_named(real, monkeypatch, theirs, advice):
    with monkeypatch.context() as patch:
        patch.setattr(network, "PROTOCOL", f"/meshpeer/trade/{theirs}")
        other = await real()
    with pytest.raises(Refused, match=f"version {theirs} of the protocol.*{advice}"):
        await ping(await real(), other)


async def test_a_crowd_of_strangers_does_not_push_out_our_own_keys(real):
    a, b = await real(), await real()
    for _ in range(a.host.peerstore.max_peers + 9):
        a.host.peerstore.add_addrs(ID(os.urandom(8)), a.host.get_addrs() * 99, 60)
    assert len(a.host.peerstore.peer_ids()) == a.host.peerstore.max_peers
    await ping(a, b)
    await a.advertise(a.record(1), ["h100"])
    await until(lambda: b.board.heard)
