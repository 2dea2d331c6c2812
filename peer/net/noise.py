"""Buffered bytes over a socket or a relayed circuit, before and after the Noise handshake."""

from typing import Any, Protocol

import trio

from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.net.fair_queue import PeerShare
from meshpeer.protocol import limits
from meshpeer.protocol.errors import Cut, LinkLost

READ_BYTES = 64 * limits.KIB
PRIORITY_READ_BYTES = 512 * limits.KIB
UNSENT_BYTES = limits.MIB


class Pipe(Protocol):
    """A two-way stream of bytes: a socket, or a circuit through a relay. A failure raises LinkLost."""

    def push(self, data: memoryview) -> int:
        """Send as much as can be sent without waiting. Returns how many bytes that was."""

    async def writable(self) -> None: ...

    async def pull(self, most: int) -> bytes: ...

    def close(self) -> None: ...


class BufferedPipe:
    """A pipe with buffers for reading and writing.

    A write is buffered whole, with no await. Noise counts messages, so half of one would ruin all later ones.
    """

    def __init__(self, pipe: Pipe, peer_share: PeerShare) -> None:
        self.peer_share = peer_share
        self.unsent = bytearray()
        self.received_at = trio.current_time()
        self._pipe = pipe
        self._unread = memoryview(b"")
        self._has_unsent = Notifier()
        self._flushing = trio.StrictFIFOLock()

    async def read(self, size: int) -> bytes:
        while len(self._unread) < size:
            data = await self._pipe.pull(PRIORITY_READ_BYTES if self.peer_share.priority_uses else READ_BYTES)
            self.received_at = trio.current_time()
            self._unread = memoryview(b"".join((self._unread, data)) if self._unread else data)
            await self.peer_share.pace()
        data = bytes(self._unread[:size])
        self._unread = self._unread[size:] or memoryview(b"")  # an empty slice would keep its buffer alive
        return data

    def put(self, data: bytes) -> None:
        if len(self.unsent) > UNSENT_BYTES:  # the peer asks for answers, and does not read them
            self.close()
            raise Cut
        view = memoryview(data)
        sent = 0 if self.unsent else self._pipe.push(view)  # it must not overtake what is waiting
        self.unsent += view[sent:]
        if self.unsent:
            self._has_unsent.notify_all()

    async def flush(self) -> None:
        """Send all that is buffered.

        Tasks take turns, so that a transfer's next frame goes behind whatever was waiting.
        """
        async with self._flushing:
            while self.unsent:
                await self._pipe.writable()
                # Push a copy. An error's traceback would keep a view alive, which blocks resizing the buffer.
                sent = self._pipe.push(memoryview(bytes(self.unsent)))
                del self.unsent[:sent]

    async def keep_flushing(self) -> None:
        while True:
            await self._has_unsent.until(lambda: self.unsent)
            await self.flush()

    async def write(self, data: bytes) -> None:
        self.put(data)
        if self.unsent:
            await self.flush()

    def close(self) -> None:
        self._unread = memoryview(b"")
        self.unsent = bytearray()
        self._pipe.close()

    def get_remote_address(self) -> None:
        """Return no address. This exists because the library's handshake calls it."""


class NoiseConnection:
    def __init__(self, wire: BufferedPipe, session: Any) -> None:
        self.wire = wire
        self.peer = str(session.get_remote_peer())
        self._cipher = session.conn
        self._plain = memoryview(b"")

    async def read_some(self, most: int) -> memoryview:
        while not self._plain:
            size = int.from_bytes(await self.wire.read(2))
            sealed = await self.wire.read(size)
            await self.wire.peer_share.pace()
            try:
                self._plain = memoryview(self._cipher.decrypt(sealed))
            except Exception:  # forged, or damaged on the way
                raise Cut from None
        data = self._plain[:most]
        self._plain = self._plain[most:] or memoryview(b"")  # an empty slice would keep its buffer alive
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
    """Run the Noise handshake. `callee` is the peer that we called, or None if we were called."""
    try:
        if callee:
            session = await noise.secure_outbound(wire, callee)
        else:
            session = await noise.secure_inbound(wire)
        return NoiseConnection(wire, session)
    except Exception:  # a stranger's bytes can make the library raise many kinds of error
        raise LinkLost("the handshake failed") from None
