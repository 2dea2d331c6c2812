"""Buffered bytes over a socket or a relayed circuit, before and after the Noise handshake."""

from typing import Any, Protocol

import trio

from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.net.fair_queue import PeerShare
from meshpeer.protocol import limits
from meshpeer.protocol.errors import Cut, LinkLost

READ_BYTES, PRIORITY_READ_BYTES = 64 * limits.KIB, 512 * limits.KIB
UNSENT_BYTES = limits.MIB


class Pipe(Protocol):
    """A failure is a LinkLost."""

    def push(self, data: memoryview) -> int:
        """Returns how much was taken."""

    async def writable(self) -> None: ...

    async def pull(self, most: int) -> bytes: ...

    def close(self) -> None: ...


class BufferedPipe:
    """A write is taken whole, with no await: Noise counts messages, so half of one would ruin the rest."""

    def __init__(self, pipe: Pipe, peer_share: PeerShare) -> None:
        self.peer_share = peer_share
        self.unsent = bytearray()
        self.heard_at = trio.current_time()
        self._pipe = pipe
        self._unread = memoryview(b"")
        self._stuck = Notifier()
        self._flushing = trio.StrictFIFOLock()

    async def read(self, size: int) -> bytes:
        while len(self._unread) < size:
            data = await self._pipe.pull(PRIORITY_READ_BYTES if self.peer_share.favours else READ_BYTES)
            self.heard_at = trio.current_time()
            self._unread = memoryview(b"".join((self._unread, data)) if self._unread else data)
            await self.peer_share.pace()
        data, self._unread = bytes(self._unread[:size]), self._unread[size:] or memoryview(b"")
        return data

    def put(self, data: bytes) -> None:
        if len(self.unsent) > UNSENT_BYTES:  # it asks for answers, and does not read them
            self.close()
            raise Cut
        self.unsent += memoryview(data)[0 if self.unsent else self._pipe.push(memoryview(data)) :]
        if self.unsent:
            self._stuck.notify_all()

    async def flush(self) -> None:
        """In turn, so that a transfer's next frame goes behind whatever was waiting."""
        async with self._flushing:
            while self.unsent:
                await self._pipe.writable()
                # A copy, since an error's traceback would pin a view.
                sent = self._pipe.push(memoryview(bytes(self.unsent)))
                del self.unsent[:sent]

    async def keep_flushing(self) -> None:
        while True:
            await self._stuck.until(lambda: self.unsent)
            await self.flush()

    async def write(self, data: bytes) -> None:
        self.put(data)
        if self.unsent:
            await self.flush()

    def close(self) -> None:
        self._unread, self.unsent = memoryview(b""), bytearray()
        self._pipe.close()

    def get_remote_address(self) -> None:
        """The library's handshake asks."""


class NoiseConnection:
    def __init__(self, wire: BufferedPipe, session: Any) -> None:
        self.wire = wire
        self.peer = str(session.get_remote_peer())
        self._cipher = session.conn
        self._plain = memoryview(b"")

    async def read_some(self, most: int) -> memoryview:
        while not self._plain:
            sealed = await self.wire.read(int.from_bytes(await self.wire.read(2)))
            await self.wire.peer_share.pace()
            try:
                self._plain = memoryview(self._cipher.decrypt(sealed))
            except Exception:  # forged, or damaged on the way
                raise Cut from None
        data, self._plain = self._plain[:most], self._plain[most:] or memoryview(b"")
        return data

    async def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += await self.read_some(size - len(data))
        return data

    def put(self, data: bytes) -> None:
        sealed = self._cipher.encrypt(data)
        self.wire.put(len(sealed).to_bytes(2) + sealed)

    async def write(self, data: bytes) -> None:
        self.put(data)
        if self.wire.unsent:
            await self.wire.flush()


async def secure(noise: Any, wire: BufferedPipe, callee: Any) -> NoiseConnection:
    """`callee` is whom we called, or None if we were called."""
    try:
        return NoiseConnection(
            wire, await (noise.secure_outbound(wire, callee) if callee else noise.secure_inbound(wire))
        )
    except Exception:  # the library lets many kinds through from a stranger's bytes
        raise LinkLost("the handshake failed") from None
