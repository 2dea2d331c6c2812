"""Circuit relay v2, as a relay's client. The wire format is libp2p's."""

from typing import Any

import trio
from google.protobuf.message import DecodeError
from libp2p.exceptions import ParseError
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb import circuit_pb2
from libp2p.utils.varint import decode_uvarint_from_stream, encode_varint_prefixed

from meshpeer.peer.net import multistream
from meshpeer.peer.net.acceptor import Acceptor
from meshpeer.peer.net.connections import Connection, connection_of
from meshpeer.peer.net.muxer import Stream
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost

HOP = "/libp2p/circuit/relay/0.2.0/hop"
STOP = "/libp2p/circuit/relay/0.2.0/stop"
MESSAGE_BYTES = 8 * limits.KIB

pb: Any = circuit_pb2


async def send(stream: Stream, message: Any) -> None:
    await stream.write(encode_varint_prefixed(message.SerializeToString()))


async def receive(stream: Stream, kind: Any) -> Any:
    reader: Any = stream
    with trio.move_on_after(limits.HANDSHAKE_S):
        try:
            size = await decode_uvarint_from_stream(reader)
            if size <= MESSAGE_BYTES:
                return kind.FromString(await stream.read(size))
        except (DecodeError, ParseError):
            pass
    raise LinkLost("its message is late or malformed")


async def request(connection: Connection, protocol: str, message: Any) -> Stream:
    """Send a relay message on a new stream. Returns the stream once the answer is OK."""
    stream = connection.open()
    try:
        await multistream.propose(stream, protocol)
        await send(stream, message)
        with trio.move_on_after(limits.HANDSHAKE_S) as waiting:
            if await multistream.answer_to_proposal(stream) != protocol:
                raise LinkLost("it does not relay")
        if waiting.cancelled_caught:
            raise LinkLost("no answer")
        status = (await receive(stream, type(message))).status
        if status != pb.OK:
            full = status in (pb.RESERVATION_REFUSED, pb.RESOURCE_LIMIT_EXCEEDED)
            raise LinkLost("the relay is full" if full else "the relay cannot reach it")
    except BaseException:
        stream.close()
        raise
    return stream


async def connect(relay: Connection, peer: str) -> Stream:
    wanted = pb.PeerId(id=ID.from_base58(peer).to_bytes())
    return await request(relay, HOP, pb.HopMessage(type=pb.HopMessage.CONNECT, peer=wanted))


async def reserve(relay: Connection) -> None:
    """Make a reservation at a relay. At a meshpeer relay, it lasts as long as the connection."""
    stream = await request(relay, HOP, pb.HopMessage(type=pb.HopMessage.RESERVE))
    stream.close()
    relay.reserved = True


async def serve_stop(acceptor: Acceptor, stream: Stream) -> None:
    """Accept a circuit from a relay at which we have a reservation.

    The caller that the relay names is ignored, because the Noise handshake proves who it is.
    """
    await receive(stream, pb.StopMessage)
    wanted = connection_of(stream).reserved
    status = pb.OK if wanted else pb.PERMISSION_DENIED
    await send(stream, pb.StopMessage(type=pb.StopMessage.STATUS, status=status))
    if wanted:
        acceptor.start_handshake(stream)
    else:
        stream.close()
