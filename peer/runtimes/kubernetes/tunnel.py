"""The provider's end of a connection to a job's port. The pod agent's end is a `tunnel.splice`."""

import trio

from meshpeer.peer.messaging.link import Link
from meshpeer.peer.messaging.tunnel import PIECE_BYTES, receive_bytes, send_bytes
from meshpeer.protocol.errors import PeerError


class Tunnel(trio.abc.HalfCloseableStream):
    """A byte stream that travels as messages, since trio's TLS streams cannot be closed in one direction."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._unread = b""
        self._ended = False

    async def _send(self, data: bytes) -> None:
        try:
            await send_bytes(self._link, data)
        except PeerError as error:
            raise trio.BrokenResourceError from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        for at in range(0, len(data), PIECE_BYTES):
            await self._send(bytes(data[at : at + PIECE_BYTES]))

    async def send_eof(self) -> None:
        await self._send(b"")

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if not (self._unread or self._ended):
            try:
                self._unread = await receive_bytes(self._link)
            except PeerError as error:
                raise trio.BrokenResourceError from error
            self._ended = not self._unread
        data = self._unread[:max_bytes]
        self._unread = self._unread[len(data) :]
        return data

    async def aclose(self) -> None:
        self._link.close()
        await trio.lowlevel.checkpoint()
