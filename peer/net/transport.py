"""TCP and yamux for py-libp2p, mended. The bytes on the wire are the same as the library's."""

import os
import struct
from typing import Any

import trio
from libp2p.custom_types import THandler
from libp2p.io.exceptions import ConnectionClosedError
from libp2p.io.trio import TrioTCPStream
from libp2p.stream_muxer.exceptions import MuxedStreamError
from libp2p.stream_muxer.yamux import yamux
from libp2p.transport.tcp import tcp

from meshpeer.peer.bell import Bell, race
from meshpeer.protocol import limits

FRAME_DATA_BYTES = 65_000  # any more spills into a second Noise message, and halves the rate
READ_BYTES = 512 * limits.KIB
BUFFERED_BYTES_OF_PEER = 128 * limits.MIB


class Socket(TrioTCPStream):
    """Reads ahead, and takes each write whole before it can be cancelled.

    Noise counts its messages, so one that is encrypted and not sent would ruin the connection.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        super().__init__(stream)
        self.closed = trio.Event()
        self._unread = memoryview(b"")
        self._unsent = bytearray()

    async def read(self, n: int | None = None) -> bytes:
        if not self._unread and n != 0:
            try:
                self._unread = memoryview(await self.stream.receive_some(READ_BYTES))
            except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
                raise ConnectionClosedError(str(error), transport="tcp") from error
            if not self._unread:
                raise ConnectionClosedError("the peer closed the connection", transport="tcp")
        data = bytes(self._unread[:n])
        self._unread = self._unread[len(data) :]
        return data

    async def write(self, data: bytes) -> None:
        self._unsent += data
        try:
            if self._push():
                return
            async with self.write_lock:
                while not self._push():
                    await self.stream.socket.wait_writable()
        except (OSError, trio.ClosedResourceError) as error:
            raise ConnectionClosedError(str(error), transport="tcp") from error

    def _push(self) -> bool:
        try:
            del self._unsent[: os.write(self.stream.socket.fileno(), self._unsent)]
        except BlockingIOError:
            return False
        return not self._unsent

    async def close(self) -> None:
        self.closed.set()
        await super().close()


class Tcp(tcp.TCP):
    def create_listener(self, handler_function: THandler) -> tcp.TCPListener:
        async def until_closed(socket: Any) -> None:
            # The library's handler never returns, so it holds its slot after the connection has gone.
            await race(lambda: handler_function(socket), socket.closed.wait)

        return super().create_listener(until_closed)


class PatientStream(yamux.YamuxStream):
    """Sleeps until the reader gives credit. The library polls, and resets a stream after 5 s without."""

    def __init__(self, *args: Any) -> None:
        self._changed = Bell()
        super().__init__(*args)

    def __setattr__(self, name: str, value: object) -> None:
        self.__dict__[name] = value
        if name in ("send_window", "closed", "send_closed"):
            self._changed.ring()

    async def write(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            await self._changed.until(lambda: self.send_window > 0 or self.closed or self.send_closed)
            if self.closed or self.send_closed:
                raise MuxedStreamError("the stream is closed")
            size = min(self.send_window, FRAME_DATA_BYTES, len(unsent))
            self.send_window -= size
            header = struct.pack(yamux.YAMUX_HEADER_FORMAT, 0, yamux.TYPE_DATA, 0, self.stream_id, size)
            await self.conn._write_frame(header + unsent[:size])
            unsent = unsent[size:]

    async def take(self) -> bytes:
        """All that has arrived, or nothing at the end. Unlike `read` it takes no locks."""
        conn = self.conn
        while not (buffer := conn.stream_buffers.get(self.stream_id)):
            if buffer is None or self.recv_closed or self.closed:
                return b""
            conn.stream_events[self.stream_id] = arrived = trio.Event()
            await arrived.wait()
        data = bytes(buffer)
        buffer.clear()
        # Credit goes back in bulk, where the library sends a frame for every read.
        if self.recv_window < self.target_recv_window // 2:
            await self._auto_tune_and_send_window_update()
        return data

    def wake_reader(self) -> None:
        """Make a waiting `take` return, which the library's own reset does not."""
        self.recv_closed = True
        if (arrived := self.conn.stream_events.get(self.stream_id)) is not None:
            arrived.set()


class Muxer(yamux.Yamux):
    async def _write_frame(self, data: bytes) -> None:
        await self.secured_conn.write(data)  # needs no lock: see Socket

    async def _read_data_body(self, length: int) -> bytes:
        if sum(map(len, self.stream_buffers.values())) > BUFFERED_BYTES_OF_PEER:
            raise trio.TooSlowError  # the one error on which the library drops the connection
        return await super()._read_data_body(length)


def install() -> None:
    """The library names these two classes directly, with no option to replace them."""
    vars(tcp)["TrioTCPStream"] = Socket
    vars(yamux)["YamuxStream"] = PatientStream
