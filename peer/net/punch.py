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
CONNECT_S = 1.5  # long enough for TCP to repeat a lost SYN once
RETRY_S = 0.05


async def _observed_address(relay: Connection) -> Punch:
    """Ask a relay at which address it sees us."""
    with closing(relay.open()) as stream:
        await multistream.propose(stream, IDENTIFY)
        await multistream.answer_to_proposal(stream)
        seen = (await circuit.receive(stream, Identify)).observed_addr
    try:
        return Punch(addr=str(Multiaddr(seen)))
    except Exception:  # the relay wrote it, and the parser raises many kinds of error
        raise LinkLost("the relay does not say where we are") from None


async def _simultaneous_open(local: tuple[Ip, int], ip: Ip, port: int, within_s: float) -> sockets.Socket:
    """Dial the peer repeatedly from a local port, and listen on that port too, until either connects."""
    made: list[sockets.Socket] = []

    async def call() -> None:
        while not made:
            try:
                made.append(await sockets.connect(ip, port, local))
            except LinkLost:
                await trio.sleep(RETRY_S)

    async def listen() -> None:
        """Accept the peer's call, in case its NAT has given it another port than the one that we dial."""
        with suppress(OSError), sockets.shared_port(ip, local) as listener:
            listener.listen()
            while not made:
                await trio.lowlevel.wait_readable(listener)
                raw, _ = listener.accept()
                caller = sockets.Socket(raw)
                if caller.ip == ip:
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


async def _connect_directly(
    connections: Connections, relayed: Connection, theirs: Punch, *, caller: bool
) -> None:
    assert relayed.relay
    assert relayed.relay.socket
    gater = connections.gater
    endpoint = parse_endpoint(theirs.addr)
    ip = plain_ip(endpoint.host) if endpoint and endpoint.ip else None
    if not (endpoint and ip and gater.may_dial(ip, endpoint.port, trusted=gater.trusts(relayed.peer))):
        raise LinkLost("it named an address that we may not dial")
    socket = await _simultaneous_open(
        relayed.relay.socket.local, ip, endpoint.port, CONNECT_S + relayed.rtt_s
    )
    connection = await connections.establish(socket, relayed.peer if caller else None)
    connection.punched = True


async def punch(connections: Connections, relayed: Connection) -> None:
    assert relayed.relay
    with closing(Link(await FramedStream.open(relayed, PROTOCOL))) as link:
        await link.send(await _observed_address(relayed.relay))
        theirs = await link.receive(Punch, within_s=limits.HANDSHAKE_S)
        await link.send(Done())
        # Wait for that message to arrive, since a NAT may refuse a call that comes early.
        await trio.sleep(relayed.rtt_s / 2)
        await _connect_directly(connections, relayed, theirs, caller=True)


async def serve_punch(connections: Connections, stream: Stream) -> None:
    relayed = connection_of(stream)
    with closing(Link(FramedStream(stream))) as link:
        # Punch only once for a connection. Otherwise a peer could make us call one port after another.
        if relayed.relay is None or relayed.upgrade is not None:
            return
        relayed.upgrade = trio.Event()
        relayed.upgrade.set()
        with trio.move_on_after(3 * limits.HANDSHAKE_S):
            ours = await _observed_address(relayed.relay)
            theirs = await link.receive(Punch)
            await link.send(ours)
            await link.receive(Done)
            await _connect_directly(connections, relayed, theirs, caller=False)
