"""A byte stream carried over a link: chunks each way, until an `Eof`."""

import math
from contextlib import suppress
from functools import partial

import trio

from meshpeer.peer.concurrency import race, together
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol.messages import Chunk, Eof

PIECE_BYTES = 256_000
BROKEN = OSError, trio.BrokenResourceError, trio.ClosedResourceError


async def receive_bytes(link: Link) -> bytes:
    """Return the next bytes, or b"" at the end. A lost link raises, so a cut is never taken for the end."""
    message: Chunk | Eof = await link.receive(Chunk, Eof, within_s=math.inf)
    return message.data if isinstance(message, Chunk) else b""


async def send_bytes(link: Link, data: bytes) -> None:
    await link.send(Chunk(data=data) if data else Eof())


async def splice(link: Link, stream: trio.abc.HalfCloseableStream) -> None:
    """Copy bytes both ways until the far end hangs up, which it does once it has read all that it wants."""

    async def outwards() -> None:
        while data := await stream.receive_some(PIECE_BYTES):
            await send_bytes(link, bytes(data))
        await send_bytes(link, b"")
        await trio.sleep_forever()

    async def inwards() -> None:
        while True:
            data = await receive_bytes(link)
            with suppress(*BROKEN):  # a server may answer before it has read everything
                await (stream.send_all(data) if data else stream.send_eof())

    with suppress(*BROKEN):
        await race(outwards, inwards)


async def bridge(one: trio.abc.HalfCloseableStream, other: trio.abc.HalfCloseableStream) -> None:
    """Copy bytes both ways between two plain streams, until both have ended."""

    async def copy(source: trio.abc.ReceiveStream, target: trio.abc.HalfCloseableStream) -> None:
        with suppress(*BROKEN):
            while data := await source.receive_some(PIECE_BYTES):
                await target.send_all(data)
        await target.send_eof()

    await together([partial(copy, one, other), partial(copy, other, one)])
