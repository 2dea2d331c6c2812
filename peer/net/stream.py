"""Length-prefixed frames on a libp2p stream."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import trio
from libp2p.exceptions import BaseLibp2pError

from meshpeer.peer.net.transport import PatientStream
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, PeerFault

_LOST = "the connection was lost"


class FramedStream:
    def __init__(self, stream: Any, nursery: trio.Nursery) -> None:
        self.peer = str(stream.muxed_conn.peer_id)
        self._stream = stream
        self._muxed: PatientStream = stream.muxed_stream
        self._nursery = nursery
        self._sending = trio.Lock()
        self._buffer = bytearray()
        self._closed = False

    async def send(self, frames: Sequence[bytes]) -> None:
        data = b"".join(part for frame in frames for part in (len(frame).to_bytes(4), frame))
        try:
            self._sending.acquire_nowait()  # saves a trip through the scheduler before the bytes leave
        except trio.WouldBlock:
            await self._sending.acquire()
        try:
            if self._closed:
                raise LinkLost(_LOST)
            await self._muxed.write(data)
        except BaseLibp2pError:
            raise LinkLost(_LOST) from None
        finally:
            self._sending.release()
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def receive(self) -> bytes:
        await self._fill(4)
        size = int.from_bytes(self._buffer[:4])
        if size > limits.FRAME_BYTES:
            raise PeerFault(f"a message of {size} bytes, over the limit of {limits.FRAME_BYTES}")
        await self._fill(4 + size)
        frame = bytes(memoryview(self._buffer)[4 : 4 + size])
        del self._buffer[: 4 + size]
        return frame

    async def _fill(self, size: int) -> None:
        while len(self._buffer) < size:
            try:
                data = b"" if self._closed else await self._muxed.take()
            except BaseLibp2pError:
                data = b""
            if not data:  # a killed peer looks like a clean end, so no message relies on the end
                raise LinkLost(_LOST)
            self._buffer += data

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._muxed.wake_reader()
            with suppress(RuntimeError):  # the whole network is closing
                self._nursery.start_soon(self._reset)

    async def _reset(self) -> None:
        self._muxed.conn.stream_buffers.get(self._muxed.stream_id, bytearray()).clear()
        with trio.move_on_after(limits.REPLY_S), suppress(BaseLibp2pError):
            await self._stream.reset()
