"""Keeping what other sweeps left in a folder apart from the trials of this one. Nothing is deleted."""

import os
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from meshpeer.peer.folders.layout import EARLIER, LOGS, TABLE
from meshpeer.peer.transfer.out_folders import delivering

_TRIALS = re.compile(r"\d{4,6}-[\w.,+-]+=[\w.=,+-]*", re.ASCII)
_HEADER = re.compile(rb"trial,.*state,exit_code,seconds,.*folder,reason\r\n")
HEADER_BYTES = 2**20


def stale_among(paths: Iterable[str], keep: Container[str]) -> list[str]:
    return [path for path in paths if _TRIALS.fullmatch(path.removeprefix(LOGS)) and path not in keep]


def is_table(path: Path) -> bool:
    """Whether the file is a sweep's table of results, as opposed to a file of the user's with that name."""
    with suppress(OSError), path.open("rb") as file:
        return bool(_HEADER.fullmatch(file.readline(HEADER_BYTES)))
    return False


def set_aside(root: Path, keep: Container[str], sweep: str, home: Path | None) -> bool:
    """Move other sweeps' trials, logs and table to `earlier/SWEEP`. Returns whether there were any."""
    folders = [folder for folder in ("", LOGS) if (root / folder).is_dir()]
    stale = stale_among((folder + name for folder in folders for name in os.listdir(root / folder)), keep)
    if stale:
        with delivering(home, root, sweep):
            earlier = root / EARLIER / sweep
            (earlier / LOGS).mkdir(parents=True, exist_ok=True)
            to_move = [*stale, TABLE] if is_table(root / TABLE) else stale
            for path in to_move:
                os.rename(root / path, earlier / path)
    return bool(stale)
