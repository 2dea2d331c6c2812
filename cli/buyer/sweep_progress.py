"""A sweep's progress: a table that redraws itself on a terminal, and a line now and then elsewhere."""

import sys
import time
from typing import Any

from meshpeer.cli.render import figure, note, table

LINE_EVERY_S = 10


class SweepProgress:
    def __init__(self) -> None:
        self.is_up = False
        self._live: Any = None
        self._said_at = time.monotonic()

    def _headline(self, news: dict[str, Any]) -> str:
        done, total = news["succeeded"] + news["failed"], news["total"]
        return f"{done} of {total} trials done, {news['failed']} failed, {news['running']} running"

    def show(self, news: dict[str, Any]) -> None:
        self.is_up |= bool(news["rows"])
        if not sys.stderr.isatty():
            if time.monotonic() - self._said_at >= LINE_EVERY_S:
                self._said_at = time.monotonic()
                note(self._headline(news))
        elif self.is_up:
            self._draw(news)

    def _draw(self, news: dict[str, Any]) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
            self._live.start()
        rows = [
            (
                row["trial"],
                row["state"],
                row["params"],
                " ".join(f"{k}={figure(v)}" for k, v in row["metrics"].items()),
            )
            for row in news["rows"]
        ]
        text = Text(
            table(("TRIAL", "STATE", "PARAMETERS", "METRICS"), rows), no_wrap=True, overflow="ellipsis"
        )
        bar = ProgressBar(news["total"], news["succeeded"] + news["failed"], width=60)
        self._live.update(Group(text, Text(self._headline(news)), bar), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
