"""The way back in for a buyer whose link was cut while its lease was being staged."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.messaging.link import Link, Silence
from meshpeer.protocol import limits
from meshpeer.protocol.errors import Cut, LinkLost, PeerFault, Refused
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import Folder


class StagingReconnect:
    """Lets a buyer go on with staging on a new link.

    The image is not pulled again. The buyer must offer the same files, within the time of its first try.
    """

    def __init__(self, link: Link) -> None:
        self.image: str | None = None
        self.downloaded: Manifest | None = None
        self.start_by = trio.current_time() + limits.START_BARRIER_S
        self._link = link
        self._offers: dict[str, Folder] = {}
        self._timed: set[str] = set()
        self._returns_left = limits.RETURNS
        self._deadline = trio.current_time() + limits.RETURNS_S
        self._waiting: tuple[Link, trio.Event] | None = None
        self._may_preload = False
        self._preload: trio.CancelScope | None = None
        self._changed = Notifier()

    @asynccontextmanager
    async def allowing_preload(self) -> AsyncIterator[None]:
        """Allow one upload on a second link. It has ended when the block does, so its files are closed."""
        self._may_preload = True
        try:
            yield
        finally:
            self._may_preload = False
            if self._preload:
                self._preload.cancel()
                with trio.CancelScope(shield=True):
                    await self._changed.until(lambda: not self._preload)

    @contextmanager
    def preloading(self) -> Iterator[None]:
        if not self._may_preload:
            raise Refused("it is fetching nothing for that lease")
        self._may_preload = False
        try:
            with trio.CancelScope() as self._preload:
                yield
        finally:
            self._preload = None
            self._changed.notify_all()

    def note_offer(self, step: str, offer: Folder) -> None:
        if step not in self._offers:
            self._deadline = max(self._deadline, trio.current_time() + limits.RETURNS_S)
        if self._offers.setdefault(step, offer) != offer:
            raise PeerFault("other files than before the cut")

    def note_size(self, step: str, done: int, total: int) -> None:
        if step not in self._timed:
            self._timed.add(step)
            self._deadline += limits.staging_s(total, 0)

    async def ask_to_resume(self, link: Link) -> bool:
        """Offer a new link to staging, and return when its conversation has ended.

        Returns False if the link was not taken.
        """
        self._link.close()
        self.turn_away()
        answered = trio.Event()
        self._waiting = link, answered
        self._changed.notify_all()
        await answered.wait()
        return not link.is_open

    def turn_away(self) -> None:
        if self._waiting:
            self._waiting[1].set()
        self._waiting = None

    def end(self, *, hang_up: bool) -> None:
        self._returns_left = -1
        self._changed.notify_all()
        if hang_up:
            self._link.close()

    async def await_return(self, error: LinkLost) -> bool:
        """Wait for a buyer that was cut off, not one that hung up. True if it is back on the same `Link`."""
        self._link.close()
        self._returns_left -= 1
        cut_off = isinstance(error, Cut | Silence) and self._offers
        if not (cut_off or self._waiting) or self._returns_left < 0 or trio.current_time() > self._deadline:
            return False
        with trio.move_on_after(limits.RETURN_S):
            await self._changed.until(
                lambda: self._returns_left < 0 or (self._waiting and not self._waiting[0].stream.stale)
            )
            if self._waiting and self._returns_left >= 0:
                self._link.borrow(*self._waiting)
                self._waiting = None
                return True
        return False
