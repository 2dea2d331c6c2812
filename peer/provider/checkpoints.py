"""Catching a job's checkpoint folder between two writes, and handing that copy to the buyer.

A copy counts only if no file was open for writing, the folder had been quiet, and nothing in it changed
while it was copied. The job goes on meanwhile, so the buyer's download reads the copy.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from meshpeer.peer.link import Link
from meshpeer.peer.transfer.exchange import Shipment
from meshpeer.peer.world import Files, Look
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, pack
from meshpeer.protocol.errors import FileError, LinkLost, Refused
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import Done, Saved
from meshpeer.protocol.text import format_bytes

QUIET_S = 1.0
# A job that saves more often is never that quiet, so after a while one of its own longest pauses will do.
RESTLESS_S, LONG_WRITES_S, SHARE_OF_LONGEST = 2.0, 60.0, 0.6
BUSY_POLL_S, POLL_S, UNUSED_POLL_S = 0.1, 1.0, 5.0
LONGEST_STEP_S = 0.5
COMPLAIN_AFTER_S = 300
SHARE_OF_DISK = 5  # two copies of a fifth fit in the 30% of a host's disk that leases leave by default


class Rest:
    """Whether the folder is at rest. Only time in which we saw the job run counts: a frozen one is quiet."""

    def __init__(self) -> None:
        self.look = Look(b"", None)
        self.quiet_s = self.unsaved_s = 0.0
        self._unwritten_s = self._longest_s = 0.0
        self._has_rested = False

    def see(self, look: Look, ran_s: float, saved: bytes) -> None:
        before, self.look = self.look, look
        same = look.mark == before.mark and not (look.writing or before.writing)
        self.quiet_s = self.quiet_s + ran_s if same else 0
        if look.mark in (b"", saved):
            self.unsaved_s = self._unwritten_s = self._longest_s = 0
            return
        ran_s = 0 if before.mark in (b"", saved) else ran_s
        self.unsaved_s += ran_s
        # Between large files, pauses mean nothing.
        self._unwritten_s = 0 if look.writing and before.writing else self._unwritten_s + ran_s
        self._longest_s = max(self._longest_s, self.quiet_s)
        self._has_rested |= self.quiet_s >= QUIET_S

    @property
    def still(self) -> bool:
        restless = self.unsaved_s >= LONG_WRITES_S or (
            self._unwritten_s >= RESTLESS_S and not self._has_rested
        )
        enough_s = min(QUIET_S, SHARE_OF_LONGEST * self._longest_s) if restless else QUIET_S
        return not (self.look.writing or self.look.problem) and self.quiet_s >= enough_s


class Checkpoints:
    def __init__(self, files: Files, folder: Path, disk_bytes: int, changed: Callable[[], None]) -> None:
        self.news = Saved(digest=None)
        self._files = files
        self._root, self._store = folder / "checkpoint", folder / "copies"
        self._room_bytes = disk_bytes // SHARE_OF_DISK
        self._changed = changed
        self._sending = trio.CancelScope()
        self._latest: Manifest | None = None
        self._mark = b""
        self._collected = True
        self._turn = trio.Lock()
        self._rest = Rest()
        self._ran_since: float | None = trio.current_time()
        self._at_stop: tuple[Look, bool] | None = None

    def set_running(self, running: bool) -> None:
        self._ran_since = (self._ran_since or trio.current_time()) if running else None

    async def _look(self, known: bytes) -> Look:
        try:
            return await self._files.look(self._root, known)
        except FileError as error:  # as when a folder was removed under us
            return Look(b"?", None, str(error))

    async def _observe(self) -> bool:
        """Returns whether there is something new. An emptied folder is only a step towards the next save."""
        look, ran_s = await self._look(self._mark), 0.0
        if self._ran_since is not None:
            ran_s, self._ran_since = (
                min(trio.current_time() - self._ran_since, LONGEST_STEP_S),
                trio.current_time(),
            )
        self._rest.see(look, ran_s, self._mark)
        return look.mark not in (b"", self._mark)

    def _tell(self, **news: object) -> None:
        if self.news != (news_now := self.news.model_copy(update=news)):
            self.news = news_now
            self._changed()

    async def watch(self) -> None:
        began, rest, wait_s = trio.current_time(), self._rest, POLL_S
        while True:
            await trio.sleep(wait_s)
            looked_at, problem = trio.current_time(), None
            # A copy that nobody would fetch is not worth the disk's time.
            if (
                self._ran_since is None
                or not self._collected
                or self._turn.locked()
                or not await self._observe()
            ):
                wait_s = POLL_S if self._mark or looked_at - began < 2 * UNUSED_POLL_S else UNUSED_POLL_S
            else:
                wait_s = BUSY_POLL_S if rest.unsaved_s < 2 * LONG_WRITES_S else LONGEST_STEP_S
                try:
                    if rest.still:
                        await self._copy(rest.look)
                except FileError as error:
                    problem, wait_s = str(error), UNUSED_POLL_S
                if problem or (
                    rest.unsaved_s > COMPLAIN_AFTER_S and not self.news.problem and self._collected
                ):
                    why = rest.look.writing and f"{rest.look.writing} stays open for writing"
                    self._tell(
                        problem=(problem or rest.look.problem or why or "the folder is never at rest")[:400]
                    )
            wait_s = max(wait_s, min(4 * (trio.current_time() - looked_at), UNUSED_POLL_S))

    async def _copy(self, before: Look) -> None:
        if before.size > self._room_bytes:
            raise FileError(f"it is over {format_bytes(self._room_bytes)}, a fifth of this lease's disk")
        async with self._turn:
            try:
                manifest = await self._files.keep(self._root, self._store, self._room_bytes)
            except FileError:
                if (await self._look(before.mark)).mark == before.mark:  # or else the job got in the way
                    await self._files.retain(self._store, self._latest or Manifest())
                    raise
            else:
                after = await self._look(b"")
                if after.mark == before.mark and not after.writing:
                    self._latest, self._mark = manifest, before.mark
                    self._collected = self.news.digest == (latest := digest(pack(manifest)))
                    self._tell(digest=latest, problem=None)
            await self._files.retain(self._store, self._latest or Manifest())

    async def before_stop(self, thaw: Callable[[], None] | None) -> None:
        """SIGTERM in the middle of a save would tear it, so with `thaw` a save gets a moment to finish."""
        deadline = trio.current_time() + limits.STOP_GRACE_S
        while True:
            settled = not await self._observe() or self._rest.still
            self._at_stop = self._rest.look, settled
            if settled or not thaw or trio.current_time() >= deadline:
                return
            thaw()
            await trio.sleep(BUSY_POLL_S)

    async def being_written(self) -> bool:
        return await self._observe() and (bool(self._rest.look.writing) or self._rest.quiet_s < QUIET_S)

    async def after_stop(self, exit_code: int) -> None:
        """A dead job holds no file open, so whether it had finished must be told from how it ended."""
        if self._at_stop is None or not await self._observe():
            return
        (before, settled), look = self._at_stop, self._rest.look
        # What changed after SIGTERM is its handler's work. Any other exit may have cut that short.
        saved_on_its_way_out = exit_code == 0 and not before.writing
        if not look.problem and (settled if look.mark == before.mark else saved_on_its_way_out):
            self._sending.cancel()  # the last receipt must not wait for an older copy to cross
            with suppress(FileError):
                await self._copy(look)

    async def send(self, link: Link, held: bytes | None) -> None:
        self._sending.cancel()  # the buyer has given that link up
        with trio.CancelScope() as self._sending:
            async with self._turn:
                if self._latest is None:
                    raise Refused("it has no checkpoint of the job")
                self._collected = True  # even if this fails, or no newer one would ever be made
                if held == self.news.digest:
                    return await link.send(Done())
                return await Shipment(link, self._files, self._latest, self._store, self._store).complete()
        raise LinkLost("a newer checkpoint took its place")
