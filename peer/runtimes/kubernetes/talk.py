"""What the provider and a pod say to each other: over TCP, one conversation a connection, behind a token.

The warden shares a container with a stranger's code, so the provider believes it no more than a peer.
"""

import hmac
import os
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Annotated, Any, Literal, Self

import trio
from pydantic import Field

from meshpeer.gpu.backend import Gpu
from meshpeer.peer.link import Handler, Link, answer_requests
from meshpeer.peer.splice import BROKEN
from meshpeer.protocol import limits
from meshpeer.protocol.codec import Count, Text
from meshpeer.protocol.errors import LinkLost, MeshError, PeerFault
from meshpeer.protocol.messages import Command, Done, Environment, Message
from meshpeer.protocol.records import GpuKind

PRELUDE_PORT, WARDEN_PORT = 61_998, 61_999  # above the ports that Linux hands out
TOKEN = "MESHPEER_POD_TOKEN"
ROOT, KIT = "/mesh", "/.meshpeer"
PYTHON = f"{KIT}/lib/ld.so", "--library-path", f"{KIT}/lib", f"{KIT}/bin/warden"
BEAT_S = 0.25
ORPHAN_S = 3600  # with no word from the provider, a pod gives its GPUs up

Signal = Literal["freeze", "thaw", "stop", "kill"]


class Cards(Message):
    """A pod sees its own GPUs alone, numbered from 0."""

    kind: GpuKind
    vendor: Literal["nvidia", "amd"] | None
    count: Count

    @classmethod
    def of(cls, gpus: Sequence[Gpu]) -> Self:
        return cls(kind=gpus[0].kind, vendor=gpus[0].vendor, count=len(gpus))

    @property
    def gpus(self) -> list[Gpu]:
        return [Gpu(str(index), self.kind, self.vendor) for index in range(self.count)]


class Trespass(Message):
    """Try to reach the provider on this port. `Done` if the network policy stops that."""

    port: Count


class Prove(Message):
    """Calls to one GPU's prover follow."""

    cards: Cards
    index: Count
    backend: Text


class Call(Message):
    pickled: bytes


class Result(Message):
    value: Any


class Leave(Message):
    """End the container."""


class Furnish(Message):
    """A folder follows, to add to this one."""

    into: Literal["work", "checkpoint"]


class Run(Message):
    command: Command
    env: Environment = Field(repr=False)
    cards: Cards
    trial: bool


class Follow(Message):
    """Send the job's output after these pieces, and then its end. `Steer` comes back, again and again."""

    seen: Count


class Steer(Message):
    signal: Signal


class Ended(Message):
    code: Annotated[int, Field(ge=0, le=255)]
    out_of_memory: bool


class Glance(Message):
    """At the checkpoint."""

    known: bytes


class Glimpse(Message):
    mark: Annotated[bytes, Field(max_length=32)]
    writing: Text | None
    size: Count


class Collect(Message):
    folder: Literal["output", "checkpoint"]


class Visit(Message):
    """After `Done`, the socket leads to this port of the job's."""

    port: Count


class TcpStream:
    """It never reads ahead, so the socket can go on as a plain one."""

    peer = source = "pod"
    path = "direct"

    def __init__(self, stream: trio.SocketStream) -> None:
        self.raw, self.lost, self.stale = stream, False, False
        self._sending = trio.Lock()
        self._unread = bytearray()

    def favour(self, favoured: bool) -> None:
        pass

    async def send(self, frames: Sequence[bytes]) -> None:
        async with self._sending:
            try:
                await self.raw.send_all(b"".join(len(frame).to_bytes(4) + frame for frame in frames))
            except BROKEN:
                raise LinkLost("the pod's connection was lost") from None

    async def _fill(self, size: int) -> None:
        with suppress(*BROKEN):
            while len(self._unread) < size and (
                data := await self.raw.receive_some(size - len(self._unread))
            ):
                self._unread += data
        if len(self._unread) < size:
            raise LinkLost("the pod's connection was lost")

    async def receive(self) -> bytes:
        await self._fill(4)
        if (size := int.from_bytes(self._unread[:4])) > limits.FRAME_BYTES:
            raise PeerFault("a message over the limit")
        await self._fill(4 + size)
        frame, self._unread = bytes(memoryview(self._unread)[4:]), bytearray()
        return frame

    def close(self) -> None:
        self.lost = self.stale = True
        self.raw.socket.close()


def socket_of(link: Link) -> trio.SocketStream:
    assert isinstance(link.stream, TcpStream)
    return link.stream.raw


async def call(ip: str, port: int, token: str, request: Message) -> Link:
    with trio.move_on_after(limits.DIAL_S), suppress(OSError):
        link = Link(stream := TcpStream(await trio.open_tcp_stream(ip, port)))
        try:
            await stream.send([token.encode()])
        except BaseException:
            link.close()
            raise
        await link.send(request)
        return link
    raise LinkLost("its pod does not answer")


def listen(port: int) -> trio.SocketListener:
    both = socket.has_dualstack_ipv6()
    made = socket.create_server(
        ("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
    )
    return trio.SocketListener(trio.socket.from_stdlib_socket(made))


async def leave(link: Link, request: Leave) -> None:
    await link.send(Done())
    os._exit(0)


async def serve(
    port: int, handlers: Mapping[type[Message], Handler], *chores: Callable[[], Awaitable[None]]
) -> None:
    """Until told to leave."""
    token = os.environ.pop(TOKEN).encode()

    async def still_here(link: Link, request: Done) -> None:
        await link.send(Done())

    async def converse(raw: trio.SocketStream) -> None:
        with closing(stream := TcpStream(raw)), suppress(MeshError, trio.TooSlowError):
            with trio.fail_after(limits.DIAL_S):
                offered = await stream.receive()
            if hmac.compare_digest(offered, token):
                nursery.cancel_scope.relative_deadline = ORPHAN_S
                await answer_requests(stream, {Done: still_here, Leave: leave, **handlers})

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.relative_deadline = ORPHAN_S
        for chore in chores:
            nursery.start_soon(chore)
        await trio.serve_listeners(converse, [listen(port)])
