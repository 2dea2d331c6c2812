"""Sending requests to a host by its id, at the addresses in its latest record."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from meshpeer.peer.discovery.directory import Directory
from meshpeer.peer.messaging.link import Link, Links
from meshpeer.protocol import limits
from meshpeer.protocol.messages import Message

Answer = TypeVar("Answer", bound=Message)


class HostClient:
    def __init__(self, links: Links, directory: Directory) -> None:
        self.links = links
        self.directory = directory

    def with_same_architecture(self, host: str) -> list[str]:
        """List this host, and the others whose records state the same kind of CPU."""
        archs = {peer: listing.record.machine.arch for peer, listing in self.directory.listings.items()}
        arch = archs.get(host)
        return [peer for peer in archs if archs[peer] == arch] if arch else [host]

    async def request(
        self, host: str, request: Message, *answers: type[Answer], within_s: float = limits.REPLY_S
    ) -> Answer:
        return await self.links.request(self.directory.contact(host), request, *answers, within_s=within_s)

    async def begin(
        self, host: str, request: Message, *answers: type[Answer], within_s: float = limits.REPLY_S
    ) -> tuple[Link, Answer]:
        """Send the first request of a longer conversation. The caller gives the link back, or closes it."""
        return await self.links.begin(self.directory.contact(host), request, *answers, within_s=within_s)

    async def open(self, host: str) -> Link:
        """Open a new link, for a request that must not be sent twice."""
        return await self.links.open(self.directory.contact(host))

    @contextmanager
    def finishing(self, link: Link) -> Iterator[None]:
        """Wrap the rest of a conversation. The link is used again only if that ends without an error."""
        try:
            yield
        except BaseException:
            link.close()
            raise
        self.links.give_back(link)
