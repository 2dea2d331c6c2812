"""What a peer can make a node hold, on real sockets."""

import gc
import os
from functools import partial

import abusers
import pytest
import trio
from loopback import ping, start, until
from siege import besiege
from support import Buyer

from meshpeer.peer.net import circuit, muxer
from meshpeer.peer.net.fair_queue import FairQueue, PeerShare
from meshpeer.peer.net.network import open_network
from meshpeer.peer.net.relay import Quotas
from meshpeer.protocol import limits
from meshpeer.protocol.errors import Cut, LinkLost, PeerFault, RelayLost
from meshpeer.protocol.records import Contact


@pytest.fixture
async def node(nursery):
    return partial(start, nursery, open_network)


def caller(victim, source="127.0.0.2"):
    return abusers.Caller(f"{victim.addrs[0]}/p2p/{victim.identity.id}", None, source)


async def deaf(stream):
    await trio.sleep_forever()


async def test_a_stranger_gets_a_small_frame_and_so_many_streams(node, nursery):
    faults = []

    async def listen(stream):
        try:
            await stream.receive()
        except PeerFault as fault:
            faults.append(str(fault))

    connection = await caller(await node(handler=listen)).connect(nursery)
    await (await abusers.opened(connection)).write((limits.REQUEST_BYTES + 1).to_bytes(4))
    await until(lambda: faults == [f"a message of {limits.REQUEST_BYTES + 1} bytes, over the limit of 32768"])
    streams = [connection.open() for _ in range(limits.STREAMS_OF_PEER + 10)]
    await until(lambda: streams[-1].failure)
    assert sum(not stream.failure for stream in streams) == limits.STREAMS_OF_PEER


async def test_a_peer_that_ignores_its_window_is_dropped(node, nursery):
    connection = await caller(await node(handler=deaf)).connect(nursery)
    (stream := await abusers.opened(connection))._send_credit = 2**30
    with pytest.raises(Cut):
        await stream.write(bytes(100 * limits.MIB))


async def test_past_the_budget_the_heaviest_address_is_dropped_and_a_lease_is_not(node, nursery):
    victim = await node()
    victim.connections.held_bytes, lease = 4 * limits.MIB, await ping(await node(), victim)
    victim.serve(deaf)
    light, heavy = [await caller(victim, f"127.0.0.{n}").connect(nursery) for n in (2, 3)]
    await (await abusers.opened(light)).write(bytes(200_000))
    with pytest.raises(Cut), trio.fail_after(20):  # noqa: PT012
        while True:
            await (await abusers.opened(heavy)).write(bytes(200_000))
            await trio.lowlevel.checkpoint()
    await lease.send([b"paid"])
    assert (await lease.receive(), await light.answers(5)) == (b"paid", True)


async def test_at_the_limit_of_connections_the_most_crowded_address_makes_room(node, nursery, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 4)
    victim = await node()
    lone = await caller(victim, "127.0.0.3").connect(nursery)
    crowd = [await caller(victim).connect(nursery) for _ in range(9)]
    await until(lambda: sum(each.closed.is_set() for each in crowd) == 6)
    assert await lone.answers(5)


async def test_a_connection_that_falls_silent_is_ended(node, monkeypatch):
    monkeypatch.setattr(limits, "PING_AFTER_S", 1.1)
    monkeypatch.setattr(limits, "PONG_S", 0.5)
    stream = await ping(await node(), other := await node())
    next(iter(other.connections)).wire.put = len  # it says no more
    with pytest.raises(Cut), trio.fail_after(10):
        await stream.receive()


async def test_a_small_message_overtakes_a_transfer(node, nursery):
    """However much was already written, and with a window that would take all of it."""
    arrived, marks = [0], []

    async def count(stream):
        stream.set_priority(True)
        while frame := await stream.receive():
            arrived[0] += len(frame)
        marks.append(arrived[0])

    a, b = await node(), await node(handler=count)
    bulk, beat = await a.open(b.contact), await a.open(b.contact)
    nursery.start_soon(bulk.send, [bytes(50_000)] * 1000)
    await until(lambda: arrived[0])
    sent_at = arrived[0]
    await beat.send([b""])
    await until(lambda: marks)
    assert marks[0] - sent_at < muxer.WINDOW_BYTES // 2


async def test_reconnections_leave_nothing_behind(node):
    server, client = await node(), await node(listen=None)

    async def reconnect(times):
        for _ in range(times):
            (await ping(client, server)).connection.close()
        await trio.sleep(0.5)
        gc.collect()
        muxers = sum(isinstance(each, muxer.Muxer) for each in gc.get_objects())
        return trio.lowlevel.current_statistics().tasks_living, len(os.listdir("/proc/self/fd")), muxers

    before, after = await reconnect(5), await reconnect(60)
    assert after == pytest.approx(before, abs=3)


@pytest.fixture
async def relayed(node, nursery):
    async def build(**quotas):
        usual = {"hosts": 9, "circuits": 9, "host_bytes_a_second": 10**9, "bytes_a_day": 10**12}
        relay, host = await node(relay=Quotas(**usual | quotas)), await node()
        nursery.start_soon(host.hold_relay, relay.contact)
        await until(lambda: host.own.relays)
        host.contact = Contact(host.identity.id, host.addrs[1:])
        return relay, host

    return build


async def test_a_relay_keeps_its_quotas_and_says_so(node, nursery, relayed):
    relay, host = await relayed(hosts=1, circuits=2)
    with pytest.raises(LinkLost, match="full"):
        await (await node()).hold_relay(relay.contact)
    hog = await caller(relay).connect(nursery)
    held = [await circuit.connect(hog, host.identity.id) for _ in range(2)]
    with pytest.raises(LinkLost, match="full"):
        await circuit.connect(hog, host.identity.id)
    buyer = await node(listen=None)
    assert (await ping(buyer, host)).path.startswith("relayed")
    await until(lambda: [bool(stream.failure) for stream in held] == [False, True])
    await relay.stop()
    with pytest.raises(RelayLost):
        await ping(await node(listen=None), host)


async def test_a_relay_that_has_spent_its_day_slows_and_does_not_cut(node, relayed):
    relay, host = await relayed(bytes_a_day=1000)
    stream, began = await ping(await node(listen=None), host), trio.current_time()
    for _ in range(4):
        await stream.send([data := os.urandom(limits.LEAST_RELAYED_BYTES_A_SECOND // 2)])
        assert await stream.receive() == data
    assert trio.current_time() - began > 1
    assert relay.relay.carried_bytes > 8 * len(data)


def test_a_provider_under_every_abuse_stays_small_paid_and_answering(buyer, tmp_path):
    honest = Buyer(tmp_path / "honest")
    with buyer.devnet("--peers", "1", "--gpus", "t4:2", "--buyer", honest.home):
        seen = besiege(buyer, honest, 8, [])
    assert set(seen.rounds) == {kind.__name__ for kind in abusers.KINDS}
    assert (seen.states, "Traceback" in seen.log) == ({("running", 1)}, False)
    assert len(seen.answers_s) > 1
    assert max(seen.rss) - seen.rss[0] < 300 * limits.MIB


async def test_a_flood_takes_turns_behind_a_quiet_address_and_leaves_nothing_in_the_queue():
    fair_queue, served = FairQueue(), []

    async def work(source, turns):
        (share := PeerShare(fair_queue, source)).charge_current_task()
        for _ in range(turns):
            await share.take_turn()
            sum(range(200_000))
            served.append(source)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(fair_queue.run)
        async with trio.open_nursery() as flood:
            for _ in range(200):
                flood.start_soon(work, "loud", 10**6)
            await until(lambda: len(served) > 30)
            before = len(served)
            await work("quiet", 1)
            assert served.index("quiet") - before < 20
            flood.cancel_scope.cancel()
        assert fair_queue._waiting == {}
        nursery.cancel_scope.cancel()
