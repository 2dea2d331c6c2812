"""Messages over streams, and a pool of idle streams, which cost both ends less than new ones."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import trio

from meshpeer.peer.interfaces.network import Network, Stream
from meshpeer.protocol import limits
from meshpeer.protocol.errors import Cut, LinkLost, MeshError, PeerFault, Refused
from meshpeer.protocol.messages import Message, Refusal, decode, encode
from meshpeer.protocol.records import Contact

R = TypeVar("R", bound=Message)

IDLE_LINKS_OF_PEER = 16
IDLE_PEERS = 1000


class Silence(LinkLost):
    """The peer sent nothing within the time allowed."""


class Link:
    """Carries one conversation at a time."""

    def __init__(self, stream: Stream) -> None:
        self.peer = stream.peer
        self.is_open = True
        self.stream = stream
        self._lender: trio.Event | None = None

    def borrow(self, other: "Link", returned: trio.Event) -> None:
        """Take over the stream of another link to the same peer. `returned` is set when we close it."""
        self.close()
        self.stream = other.stream
        self.is_open = True
        self._lender = returned
        other.is_open = False
        self.stream.set_priority(True)

    async def send(self, *messages: Message) -> None:
        try:
            await self.stream.send([encode(message) for message in messages])
        except BaseException:
            self.close()  # a part of a frame may have gone out
            raise

    async def receive(self, *kinds: type[R], within_s: float = limits.REPLY_S) -> R:
        with trio.move_on_after(within_s) as waiting:
            message = decode(await self.stream.receive())
        if waiting.cancelled_caught:
            raise Silence(f"no answer in {within_s:.0f} s")
        if isinstance(message, kinds):
            return message
        if isinstance(message, Refusal):
            raise Refused(message.reason)
        raise PeerFault(f"an unexpected {type(message).__name__} message")

    def close(self) -> None:
        self.is_open = False
        self.stream.close()
        if self._lender is not None:
            self._lender.set()


class Links:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._idle: dict[str, list[Link]] = {}

    async def begin(
        self, contact: Contact, request: Message, *kinds: type[R], within_s: float = limits.REPLY_S
    ) -> tuple[Link, R]:
        """Start a conversation. The caller then gives the link back, or closes it."""
        was_cut = False
        while True:
            idle = self._idle.get(contact.peer, [])
            while idle and idle[-1].stream.stale:
                idle.pop().close()
            reused = bool(idle)
            link = idle.pop() if idle else Link(await self._network.open(contact))
            link.stream.set_priority(True)
            try:
                await link.send(request)
                return link, await link.receive(*kinds, within_s=within_s)
            except BaseException as error:
                link.close()
                # An idle stream, or its connection, may have died unseen. These requests are safe to repeat.
                if reused and type(error) in (LinkLost, Cut):
                    continue
                if was_cut or type(error) is not Cut:
                    raise
                was_cut = True

    async def open(self, contact: Contact) -> Link:
        """Open a new link, for a request that must not be sent twice."""
        link = Link(await self._network.open(contact))
        link.stream.set_priority(True)
        return link

    async def request(
        self, contact: Contact, request: Message, *kinds: type[R], within_s: float = limits.REPLY_S
    ) -> R:
        link, reply = await self.begin(contact, request, *kinds, within_s=within_s)
        self.give_back(link)
        return reply

    def give_back(self, link: Link) -> None:
        """Keep a link whose conversation is over for the next one, or close it if the pool is full."""
        link.stream.set_priority(False)
        idle = self._idle.pop(link.peer, [])
        self._idle[link.peer] = idle  # the most recently used peer is last
        if len(self._idle) > IDLE_PEERS:
            self._forget(next(iter(self._idle)))
        if link.is_open and len(idle) < IDLE_LINKS_OF_PEER:
            idle.append(link)
        else:
            link.close()

    def _forget(self, peer: str) -> None:
        for link in self._idle.pop(peer, ()):
            link.close()

    async def check_liveness(self, peer: str) -> None:
        """Check the connection to a silent peer, and close its idle links, which may be dead."""
        self._forget(peer)
        await self._network.check_liveness(peer)


Handler = Callable[[Link, Any], Awaitable[None]]


async def answer_requests(stream: Stream, handlers: Mapping[type[Message], Handler]) -> None:
    """Serve conversations until the stream ends. A failed one ends it, with the reason."""
    link = Link(stream)
    try:
        while link.is_open:
            request = await link.receive(*handlers, within_s=limits.IDLE_LINK_S)
            await handlers[type(request)](link, request)
            link.stream.set_priority(False)
    except LinkLost:
        pass
    except MeshError as error:
        await _refuse(link, error)
    finally:
        link.close()


async def _refuse(link: Link, error: MeshError) -> None:
    try:
        with trio.move_on_after(limits.SILENCE_S):
            await link.send(Refusal(reason=str(error)))
            while True:  # closing with data unread could lose the reason, so the peer hangs up first
                await link.receive(Message)
    except MeshError:
        pass
