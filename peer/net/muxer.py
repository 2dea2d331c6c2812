"""yamux: many streams on one connection.

The library's takes any number of streams and ignores its own receive windows, so a peer could fill our
memory. It also resets a stream whose reader is slow, and never notices a dead connection.
"""

import math
import struct
from collections.abc import Callable
from contextlib import suppress

import trio

from meshpeer.peer.concurrency import Notifier, race
from meshpeer.peer.net.noise import NoiseConnection
from meshpeer.protocol import limits
from meshpeer.protocol.errors import Cut, LinkLost

PROTOCOL = "/yamux/1.0.0"
HEADER = struct.Struct("!BBHII")
DATA, WINDOW, PING, GO_AWAY = range(4)
SYN, ACK, FIN, RST = 1, 2, 4, 8

FIRST_WINDOW_BYTES, WINDOW_BYTES = 256 * limits.KIB, 16 * limits.MIB
FRAME_DATA_BYTES = 65_000  # any more spills into a second Noise message
QUEUED_BYTES = 16 * limits.KIB
STREAM_BYTES = 8 * limits.KIB  # what a stream and its task cost, empty
LEAST_EPOCH_S = 0.02


class Stream:
    def __init__(self, muxer: "Muxer", number: int) -> None:
        self.muxer = muxer
        self.number = number
        self.failure: LinkLost | None = None  # what was received before it can still be read
        self.finished = False  # the peer has no more to say
        self._has_priority = False
        self._buffer = bytearray()
        self._unsent = 0
        self._allowance = self._credit = self._window = FIRST_WINDOW_BYTES  # ours; the peer's; its most
        self.most_window = WINDOW_BYTES
        self._granted_at = trio.current_time()
        self._changed = Notifier()

    @property
    def has_priority(self) -> bool:
        return self._has_priority

    @has_priority.setter
    def has_priority(self, has_priority: bool) -> None:
        has_priority = has_priority and self.number in self.muxer.streams
        self.muxer.peer_share.favours += has_priority - self._has_priority
        self.muxer.peer_share.had_priority |= has_priority
        self._has_priority = has_priority

    @property
    def weight(self) -> int:
        return 0 if self._has_priority else STREAM_BYTES + len(self._buffer) + self._unsent

    @property
    def outstanding(self) -> int:
        """What has come and is unread, or may still come."""
        return self._credit + len(self._buffer)

    def push(self, data: memoryview) -> int:
        sent = 0
        while self._can_send() and sent < len(data) and len(self.muxer.wire.unsent) < QUEUED_BYTES:
            size = min(len(data) - sent, self._allowance, FRAME_DATA_BYTES)
            self._allowance -= size
            self.muxer.send(DATA, 0, self.number, size, data[sent : sent + size])
            sent += size
        return sent

    def _can_send(self) -> bool:
        if self.failure:
            raise type(self.failure)(*self.failure.args)
        return self._allowance > 0

    async def writable(self) -> None:
        await self._changed.until(self._can_send)
        if self.muxer.wire.unsent:
            await self.muxer.wire.flush()

    async def write(self, data: bytes) -> None:
        view = memoryview(data)
        try:
            while view := view[self.push(view) :]:
                if not self._unsent:
                    self._unsent = len(data)
                    self.muxer.took_on(self.weight)
                await self.writable()
        finally:
            self._unsent = 0

    async def wait_for(self, size: int) -> None:
        """The bytes stay here, where they are counted, until all have come."""
        while len(self._buffer) < size:
            self._can_send()
            if self.finished:
                raise LinkLost("the peer ended the stream")
            if self.outstanding < size:
                self._grant(max(self._window, 2 * size))
            await self._changed.wait()

    def take(self, size: int) -> bytes:
        with memoryview(self._buffer) as view:
            data = bytes(view[:size])
        del self._buffer[:size]
        if self.outstanding < self._window // 2 and not self.failure:
            # The window grows only while the reader keeps up, so on a slow link little is in flight.
            is_drained_fast = trio.current_time() - self._granted_at < max(
                4 * self.muxer.rtt_s, LEAST_EPOCH_S
            )
            self._grant(2 * self._window if is_drained_fast else self._window)
        return data

    def _grant(self, window: int) -> None:
        self._window, self._granted_at = min(window, self.most_window), trio.current_time()
        if (more := self._window - self.outstanding) > 0:
            self._credit += more
            self.muxer.tell(WINDOW, 0, self.number, more)

    async def read(self, size: int) -> bytes:
        await self.wait_for(size)
        if not self._has_priority:
            await self.muxer.peer_share.take_turn()
            await self.wait_for(size)  # it may have been closed meanwhile
        return self.take(size)

    async def pull(self, most: int) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        await self.wait_for(1)
        return self.take(most)

    def receive(self, data: memoryview) -> None:
        self._credit -= len(data)
        if self._credit < 0:
            raise Cut
        self._buffer += data
        if not self._has_priority:
            self.muxer.took_on(len(data))
        self._changed.notify_all()

    def receive_frame(self, flags: int, allowance: int) -> None:
        self._allowance += allowance
        self.finished |= bool(flags & FIN)
        if flags & RST:
            self.fail(LinkLost("the connection was lost"))
        self._changed.notify_all()

    def fail(self, failure: LinkLost, *, readable: bool = True) -> None:
        self.failure = self.failure or failure
        if not readable:
            self._buffer.clear()
        if not self._buffer:
            self.has_priority = False
            self.muxer.streams.pop(self.number, None)
        self._changed.notify_all()

    def finish(self) -> None:
        if not self.failure:
            self.muxer.tell(WINDOW, FIN, self.number, 0)

    def close(self, flag: int = RST) -> None:
        if not self.failure:
            self.muxer.tell(WINDOW, flag, self.number, 0)
        self.fail(LinkLost("the connection was lost"), readable=False)


class Muxer:
    def __init__(self, secured: NoiseConnection, *, caller: bool, took_on: Callable[[int], None]) -> None:
        self.wire, self.peer_share, self.peer = secured.wire, secured.wire.peer_share, secured.peer
        self.streams: dict[int, Stream] = {}
        self.closed = trio.Event()
        self.caller, self.took_on = caller, took_on
        self._secured = secured
        self._next = 1 if caller else 2
        self._least_rtt_s = math.inf  # later pings may wait behind a transfer
        self._pings = 0
        self._pinged_at = self._said_at = -math.inf
        self._ponged = Notifier()

    @property
    def rtt_s(self) -> float:
        return 0 if self._least_rtt_s == math.inf else self._least_rtt_s

    @property
    def weight(self) -> int:
        return len(self.wire.unsent) + sum(stream.weight for stream in self.streams.values())

    def send(self, kind: int, flags: int, number: int, size: int, data: memoryview | bytes = b"") -> None:
        self._said_at = trio.current_time()
        self._secured.put(HEADER.pack(0, kind, flags, number, size) + data)

    def tell(self, kind: int, flags: int, number: int, size: int) -> None:
        """The reading task finds out if this fails."""
        with suppress(LinkLost):
            self.send(kind, flags, number, size)
        if self.wire.unsent:
            self.took_on(2 * HEADER.size)

    def open(self) -> Stream:
        if self.closed.is_set():
            raise Cut
        stream = self.streams[self._next] = Stream(self, self._next)
        self._next += 2
        self.tell(WINDOW, SYN, stream.number, 0)
        return stream

    def _ping(self) -> float:
        self._pings, self._pinged_at = self._pings + 1, trio.current_time()
        self.tell(PING, SYN, 0, self._pings)
        return self._pinged_at

    async def answers(self, within_s: float) -> bool:
        asked_at = self._ping()
        with trio.move_on_after(within_s):
            await self._ponged.until(lambda: self.wire.heard_at >= asked_at or self.closed.is_set())
        return self.wire.heard_at >= asked_at and not self.closed.is_set()

    def close(self) -> None:
        self.closed.set()
        for stream in list(self.streams.values()):
            stream.fail(Cut(), readable=stream.has_priority)  # nothing counts what a closed connection holds
        self.wire.close()
        self._ponged.notify_all()

    async def run(self, accept: Callable[[Stream], None]) -> None:
        try:
            with suppress(LinkLost):
                await race(lambda: self._read(accept), self.wire.keep_flushing, self._keep_alive)
        finally:
            self.close()

    async def _keep_alive(self) -> None:
        """Which also keeps a NAT's mapping. One end is a second earlier, so that the two seldom both ping."""
        after_s = limits.PING_AFTER_S - self.caller
        self._ping()
        while True:
            heard_at, unanswered = self.wire.heard_at, self._pinged_at > self.wire.heard_at
            # Our silence counts too, since a sender's own ping may be stuck behind what it is sending.
            due = self._pinged_at + limits.PONG_S if unanswered else min(heard_at, self._said_at) + after_s
            if trio.current_time() < due:
                await trio.sleep_until(min(due, trio.current_time() + after_s))
            elif unanswered:
                return
            else:
                self._ping()

    async def _read(self, accept: Callable[[Stream], None]) -> None:
        while not self.closed.is_set():
            _, kind, flags, number, size = HEADER.unpack(await self._secured.read(HEADER.size))
            await self.peer_share.pace()
            if kind == PING:
                self._hear_ping(flags, size)
                continue
            if kind not in (DATA, WINDOW):
                return
            if flags & SYN:
                self._accept(number, accept)
                await trio.lowlevel.checkpoint()  # so that its task's work falls in this turn
            left = size if kind == DATA else 0
            while left:
                left -= len(data := await self._secured.read_some(left))
                if stream := self.streams.get(number):
                    stream.receive(data)
            if (kind == WINDOW or flags) and (stream := self.streams.get(number)):
                stream.receive_frame(flags, size if kind == WINDOW else 0)

    def _hear_ping(self, flags: int, value: int) -> None:
        if flags & SYN:
            return self.tell(PING, ACK, 0, value)
        if value == self._pings:
            self._least_rtt_s = min(self._least_rtt_s, trio.current_time() - self._pinged_at)
        return self._ponged.notify_all()

    def _accept(self, number: int, accept: Callable[[Stream], None]) -> None:
        if number in self.streams or number % 2 == self.caller:
            raise Cut
        theirs = (
            each for each in self.streams.values() if each.number % 2 == number % 2 and not each.has_priority
        )
        if len(self.streams) >= limits.STREAMS_OF_PEER and len(list(theirs)) >= limits.STREAMS_OF_PEER:
            return self.tell(WINDOW, RST, number, 0)
        self.streams[number] = stream = Stream(self, number)
        self.tell(WINDOW, ACK, number, 0)
        self.took_on(STREAM_BYTES)
        return accept(stream)
