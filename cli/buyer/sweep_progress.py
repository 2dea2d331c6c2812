"""Shows a sweep's progress: as a live table on a terminal, and otherwise as an occasional line."""

import sys
import time
from typing import Any

from meshpeer.cli.render import figure, note, table

LINE_EVERY_S = 10


class SweepProgress:
    def __init__(self) -> None:
        self.has_rows = False
        self._live: Any = None
        self._printed_at = time.monotonic()

    def _headline(self, progress: dict[str, Any]) -> str:
        failed = progress["failed"]
        done = progress["succeeded"] + failed
        return f"{done} of {progress['total']} trials done, {failed} failed, {progress['running']} running"

    def show(self, progress: dict[str, Any]) -> None:
        if progress["rows"]:
            self.has_rows = True
        if not sys.stderr.isatty():
            if time.monotonic() - self._printed_at >= LINE_EVERY_S:
                self._printed_at = time.monotonic()
                note(self._headline(progress))
        elif self.has_rows:
            self._draw(progress)

    def _draw(self, progress: dict[str, Any]) -> None:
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
            for row in progress["rows"]
        ]
        text = Text(
            table(("TRIAL", "STATE", "PARAMETERS", "METRICS"), rows), no_wrap=True, overflow="ellipsis"
        )
        bar = ProgressBar(progress["total"], progress["succeeded"] + progress["failed"], width=60)
        self._live.update(Group(text, Text(self._headline(progress)), bar), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
