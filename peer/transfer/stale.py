"""Keeping what other sweeps left in a folder apart from the trials of this one. Nothing is deleted."""

import os
import re
from collections.abc import Container, Iterable
from pathlib import Path

from meshpeer.peer.transfer.layout import EARLIER, LOGS, TABLE

_TRIALS = re.compile(r"\d{4,6}-[\w.,+-]+=[\w.=,+-]*", re.ASCII)


def stale_among(paths: Iterable[str], keep: Container[str]) -> list[str]:
    return [path for path in paths if _TRIALS.fullmatch(path.removeprefix(LOGS)) and path not in keep]


def set_aside(root: Path, keep: Container[str], sweep: str) -> bool:
    """Trials' folders and logs go to `earlier/SWEEP`, with their table. Returns whether there were any."""
    folders = [folder for folder in ("", LOGS) if (root / folder).is_dir()]
    stale = stale_among((folder + name for folder in folders for name in os.listdir(root / folder)), keep)
    if stale:
        (to := root / EARLIER / sweep / LOGS).mkdir(parents=True, exist_ok=True)
        for path in [*stale, TABLE] if (root / TABLE).exists() else stale:
            os.rename(root / path, to.parent / path)
    return bool(stale)
