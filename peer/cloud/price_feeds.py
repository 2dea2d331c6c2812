"""A cache of other markets' prices, and a runner for the commands that sublet a GPU to another market."""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio
from pydantic import BaseModel, TypeAdapter, ValidationError

from meshpeer.market.outside import OutsidePrice
from meshpeer.peer.concurrency import together
from meshpeer.peer.config.keys import write_private
from meshpeer.peer.config.settings import OutsideSettings
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.text import printable

log = logging.getLogger(__name__)

FETCH_S = 120
RETRY_MS = 300_000
POLL_S = 5
COMMAND_S = 300


class Feed(BaseModel):
    prices: list[OutsidePrice] = []
    fetched_ms: int | None = None  # for a CSV file, the time at which the file was saved
    tried_ms: int = 0
    problem: str | None = None


_FEEDS = TypeAdapter(dict[str, Feed])
_PRICES = TypeAdapter(list[OutsidePrice])


class OutsidePrices:
    """Keeps the prices of the configured sources up to date.

    Each source is read by a separate process, so one that hangs or sends too much cannot harm this one.
    """

    def __init__(self, settings: OutsideSettings, home: Path, now_ms: Callable[[], int]) -> None:
        self.settings = settings
        self._home = home
        self._file = home / "outside-prices.json"
        self._now_ms = now_ms
        self._feeds: dict[str, Feed] = {}
        self._fetching = trio.Lock()
        with suppress(OSError, ValidationError):
            self._feeds = _FEEDS.validate_json(self._file.read_bytes())

    @property
    def feeds(self) -> dict[str, Feed]:
        return {source: self._feeds.get(source, Feed()) for source in self.settings.sources}

    def is_stale(self, feed: Feed) -> bool:
        return feed.fetched_ms is None or abs(self._now_ms() - feed.fetched_ms) > self.settings.stale_after

    def fresh(self) -> list[OutsidePrice]:
        return [price for feed in self.feeds.values() if not self.is_stale(feed) for price in feed.prices]

    def _path(self, source: str) -> Path | None:
        return self._home / os.path.expanduser(source) if source.lower().endswith(".csv") else None

    def _saved_ms(self, source: str) -> int | None:
        with suppress(OSError):
            if path := self._path(source):
                return path.stat().st_mtime_ns // 10**6
        return None

    def _is_due(self, source: str, feed: Feed) -> bool:
        wait_ms = min(self.settings.every, RETRY_MS) if feed.problem else self.settings.every
        if abs(self._now_ms() - feed.tried_ms) >= wait_ms:
            return True
        saved_ms = self._saved_ms(source) or 0
        return 0 < feed.tried_ms <= saved_ms  # its file was saved after we last read it

    async def refresh(self) -> None:
        async with self._fetching:
            due = [(source, feed) for source, feed in self.feeds.items() if self._is_due(source, feed)]
            await together([partial(self._fetch, source, feed) for source, feed in due])

    async def keep_fresh(self) -> None:
        while self.settings.sources:
            await self.refresh()
            await trio.sleep(POLL_S)

    async def _fetch(self, source: str, feed: Feed) -> None:
        command = [sys.executable, "-m", "meshpeer.cli.price_feed", str(self._path(source) or source)]
        feed = feed.model_copy(update={"tried_ms": self._now_ms()})
        problem = f"no answer in {FETCH_S} s"
        seen_ms = min(self._saved_ms(source) or feed.tried_ms, feed.tried_ms)
        try:
            with trio.move_on_after(FETCH_S):
                done = await trio.run_process(
                    command, capture_stdout=True, capture_stderr=True, check=False, cwd="/"
                )
                if done.returncode:
                    problem = _last_line(done.stderr) or "it failed"
                else:
                    problem = ""
                    feed.prices = _PRICES.validate_json(done.stdout)
                    feed.fetched_ms = seen_ms
        except (OSError, ValidationError) as error:
            problem = f"its reader failed ({type(error).__name__})"
        if problem and problem != feed.problem:
            log.warning("no prices from %s: %s", source, problem)
        feed.problem = problem or None
        self._feeds[source] = feed
        with suppress(OSError):
            write_private(self._file, _FEEDS.dump_json(self._feeds))


def _last_line(output: bytes) -> str:
    return printable(output.decode(errors="replace").strip().rpartition("\n")[2][:300])


async def run_for_gpu(locks: Path, words: Sequence[str], gpu: str) -> None:
    """Run one of the operator's commands for a GPU.

    A lock that outlives the provider allows one command at a time for each GPU. Otherwise a slow start
    command could finish after the next provider's stop command.
    """
    lock = locks / f"sublet-{digest(gpu.encode()).hex()[:16]}.lock"
    limited = "flock", "--close", str(lock), "timeout", "--kill-after=10", str(COMMAND_S)
    try:
        # A pipe would be held open by any process that the command leaves running.
        with tempfile.TemporaryFile() as output:
            process = await trio.lowlevel.open_process(
                [*limited, *(word.replace("{gpu}", gpu) for word in words)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"MESH_GPU": gpu},
                start_new_session=True,
            )
            if code := await process.wait():
                size = output.seek(0, os.SEEK_END)
                output.seek(max(size - 1000, 0))
                raise MeshError(f"exit code {code}: {_last_line(output.read())}".rstrip(": "))
    except OSError as error:
        raise MeshError(f"cannot run it under flock: {error.strerror}") from None
