"""Hole punching: two peers that met through a relay call each other at the same moment.

Each calls from the port of its connection to the relay, and names the address that the relay saw. That works
where a NAT keeps one outside port for one inside port, or where one of the two has no NAT.
"""

from contextlib import closing, suppress

import trio
from libp2p.identity.identify.identify import ID as IDENTIFY
from libp2p.identity.identify.pb.identify_pb2 import Identify
from multiaddr import Multiaddr

from meshpeer.peer.concurrency import race
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.net import circuit, multistream, sockets
from meshpeer.peer.net.connections import Connection, Connections, connection_of
from meshpeer.peer.net.muxer import Stream
from meshpeer.peer.net.stream import FramedStream
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import Ip, parse_endpoint, plain_ip
from meshpeer.protocol.errors import LinkLost
from meshpeer.protocol.messages import Done, Punch

PROTOCOL = "/meshpeer/punch/1"
KNOCK_S, KNOCK_AGAIN_S = 1.5, 0.05  # long enough for TCP to repeat a lost SYN once


async def _outside(relay: Connection) -> Punch:
    with closing(relay.open()) as stream:
        await multistream.propose(stream, IDENTIFY)
        await multistream.answer_to_proposal(stream)
        seen = (await circuit.receive(stream, Identify)).observed_addr
    try:
        return Punch(addr=str(Multiaddr(seen)))
    except Exception:  # the relay wrote it, and the parser raises many kinds
        raise LinkLost("the relay does not say where we are") from None


async def _knock(local: tuple[Ip, int], ip: Ip, port: int, within_s: float) -> sockets.Socket:
    made: list[sockets.Socket] = []

    async def call() -> None:
        while not made:
            try:
                made.append(await sockets.connect(ip, port, local))
            except LinkLost:
                await trio.sleep(KNOCK_AGAIN_S)

    async def listen() -> None:
        """For a peer whose NAT has given it another port."""
        with suppress(OSError), sockets.shared_port(ip, local) as listener:
            listener.listen()
            while not made:
                await trio.lowlevel.wait_readable(listener)
                if (caller := sockets.Socket(listener.accept()[0])).ip == ip:
                    made.append(caller)
                else:
                    caller.close()
        if not made:
            await trio.sleep_forever()

    try:
        with trio.move_on_after(within_s):
            await race(listen, call)
            return made.pop()
        raise LinkLost("no hole could be punched")
    finally:
        for spare in made:
            spare.close()


async def _meet(connections: Connections, relayed: Connection, theirs: Punch, *, caller: bool) -> None:
    assert relayed.relay
    assert relayed.relay.socket
    gater, endpoint = connections.gater, parse_endpoint(theirs.addr)
    if not (
        endpoint
        and endpoint.ip
        and gater.may_dial(ip := plain_ip(endpoint.host), endpoint.port, trusted=gater.trusts(relayed.peer))
    ):
        raise LinkLost("it named an address that we may not dial")
    socket = await _knock(relayed.relay.socket.local, ip, endpoint.port, KNOCK_S + relayed.rtt_s)
    (await connections.establish(socket, relayed.peer if caller else None)).punched = True


async def punch(connections: Connections, relayed: Connection) -> None:
    assert relayed.relay
    with closing(Link(await FramedStream.open(relayed, PROTOCOL))) as link:
        await link.send(await _outside(relayed.relay))
        theirs = await link.receive(Punch, within_s=limits.HANDSHAKE_S)
        await link.send(Done())
        await trio.sleep(relayed.rtt_s / 2)  # while that crosses, as a NAT may refuse a call that is early
        await _meet(connections, relayed, theirs, caller=True)


async def be_punched(connections: Connections, stream: Stream) -> None:
    relayed = connection_of(stream)
    with closing(Link(FramedStream(stream))) as link:
        # Once, or a peer could have us call any port.
        if relayed.relay is None or relayed.upgrade is not None:
            return
        relayed.upgrade = trio.Event()
        relayed.upgrade.set()
        with trio.move_on_after(3 * limits.HANDSHAKE_S):
            ours = await _outside(relayed.relay)
            theirs = await link.receive(Punch)
            await link.send(ours)
            await link.receive(Done)
            await _meet(connections, relayed, theirs, caller=False)
