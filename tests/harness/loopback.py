"""Bare network nodes in this process, which echo what they are sent."""

import os

import trio

from meshpeer.peer.net.connection_gater import Rules
from meshpeer.peer.net.network import Setup
from meshpeer.protocol.errors import LinkLost, PeerFault
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.records import Contact

LOOPBACK = "/ip4/127.0.0.1/tcp/0"


class Board:
    """Records here are `peer:sequence`."""

    def __init__(self):
        self.heard = set()

    def inspect(self, data):
        peer, colon, sequence = data.decode(errors="replace").partition(":")
        if not colon:
            raise PeerFault("not a record")
        return peer, int(sequence)

    def receive_record(self, data, publisher=None):
        self.heard.add(data)

    def contact(self, peer):
        return Contact(peer, ())


async def echo(stream):
    stream.set_priority(True)
    while True:
        try:
            frame = await stream.receive()
            await stream.send([frame])
        except LinkLost:
            return
        except PeerFault as fault:
            await stream.send([str(fault).encode()])
            await trio.sleep_forever()


async def until(condition, within_s=15):
    with trio.fail_after(within_s):
        while not condition():
            await trio.sleep(0.02)


async def start(nursery, opener, *, listen=LOOPBACK, handler=echo, topics=("h100",), identity=None, **setup):
    async def live(task_status):
        who, stop, stopped = identity or Identity(os.urandom(32)), trio.Event(), trio.Event()
        async with opener(
            who, "lab", Setup([listen] if listen else [], **{"rules": Rules(dial=["127.0.0.0/8"])} | setup)
        ) as node:
            node.identity, node.contact, node.board = who, Contact(who.id, node.addrs), Board()
            node.stop = lambda: stop.set() or stopped.wait()
            node.record = lambda sequence: f"{who.id}:{sequence}".encode()
            node.serve(handler)
            await node.subscribe(topics, node.board)
            task_status.started(node)
            await stop.wait()
        stopped.set()

    return await nursery.start(live)


async def ping(a, b):
    stream = await a.open(b.contact)
    stream.set_priority(True)
    await stream.send([b"ping"])
    assert await stream.receive() == b"ping"
    return stream
