"""A record of the folders that outputs went to, so that a later upload can leave the outputs out. Blocking.

Such a folder may hold the user's own files too. They are those that it held before a delivery and that no
earlier delivery wrote, and those that were made or changed after the last delivery must have ended.
"""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from blake3 import blake3

from meshpeer.protocol import limits

RECORDS = "out-folders"  # in meshpeer's home, with one file for each folder
SCRATCH_PREFIX = b".meshpeer-"  # of the folder that a download is written to first
MAX_RECORDS = 256
MAX_OWN_FILES = 1000  # a folder with more is the user's own, and is not recorded
# A delivery is taken to last no longer than it would on a slow disk.
DELIVERY_BASE_S, DELIVERY_FILES_PER_S, DELIVERY_BYTES_PER_S = 10.0, 200, 10 * limits.MIB


@dataclass(frozen=True)
class _Record:
    inode: int  # differs if the folder was deleted and made again
    delivered_at_s: float  # when the last delivery began
    own_files: list[str]  # as of then, by their paths in the folder


def remember_out(home: Path, out: Path) -> None:
    """Record that outputs are about to be written to `out`, and create it if it is missing.

    Call this just before anything is written to or moved within `out`. It raises no OSError, since a
    delivery matters more than its record.
    """
    with suppress(OSError):
        out.mkdir(parents=True, exist_ok=True)
        folder = os.fsencode(os.path.realpath(out))
        record_path = home / RECORDS / _record_name(folder)
        own_files = _own_files_before_delivery(folder, _load(record_path, folder))
        if len(own_files) > MAX_OWN_FILES:
            record_path.unlink(missing_ok=True)
            return
        _save(record_path, _Record(os.stat(folder).st_ino, time.time(), own_files))
        _delete_oldest(record_path.parent)


class OutFolders:
    """The recorded folders, for the length of one upload."""

    def __init__(self, home: Path) -> None:
        self._records = home / RECORDS
        self._names: set[str] = set()
        with suppress(FileNotFoundError):
            self._names = set(os.listdir(self._records))

    def own_files(self, folder: bytes) -> list[bytes] | None:
        """The paths of the user's own files in a folder, or None if it holds no outputs.

        `folder` is an absolute path with no links in it.
        """
        name = _record_name(folder)
        record = _load(self._records / name, folder) if name in self._names else None
        if record is None:
            return None
        files = dict(_files_in(folder))
        own_files = _own_files(files, record)
        return [os.fsencode(path) for path in own_files] if len(own_files) < len(files) else None


def _own_files_before_delivery(folder: bytes, record: _Record | None) -> list[str]:
    if record is None:
        return [path for path, _ in islice(_files_in(folder), MAX_OWN_FILES + 1)]
    if time.time() < record.delivered_at_s + DELIVERY_BASE_S:  # spares a sweep a walk for each trial
        return record.own_files
    return _own_files(dict(_files_in(folder)), record)


def _own_files(files: dict[str, os.stat_result], record: _Record) -> list[str]:
    new_sizes = [info.st_size for info in files.values() if info.st_ctime >= record.delivered_at_s]
    writing_s = len(new_sizes) / DELIVERY_FILES_PER_S + sum(new_sizes) / DELIVERY_BYTES_PER_S
    ended_at_s = record.delivered_at_s + DELIVERY_BASE_S + writing_s
    known = set(record.own_files)
    return [path for path, info in files.items() if path in known or info.st_ctime > ended_at_s]


def _files_in(folder: bytes) -> Iterator[tuple[str, os.stat_result]]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(SCRATCH_PREFIX)]
        for name in names:
            path = os.path.join(parent, name)
            with suppress(FileNotFoundError):
                yield os.fsdecode(path[len(folder) + 1 :]), os.lstat(path)


def _record_name(folder: bytes) -> str:
    return blake3(folder).hexdigest(16)


def _load(record_path: Path, folder: bytes) -> _Record | None:
    try:
        record = _Record(**json.loads(record_path.read_bytes()))
        return record if record.inode == os.stat(folder).st_ino else None
    except (OSError, ValueError, TypeError):
        return None


def _save(record_path: Path, record: _Record) -> None:
    record_path.parent.mkdir(0o700, parents=True, exist_ok=True)
    partial = record_path.with_suffix(f".{secrets.token_hex(4)}")
    partial.write_text(json.dumps(asdict(record)))
    partial.replace(record_path)


def _delete_oldest(records: Path) -> None:
    paths = list(records.iterdir())
    if len(paths) > MAX_RECORDS:
        paths.sort(key=lambda path: path.stat().st_mtime_ns)
        for path in paths[:-MAX_RECORDS]:
            path.unlink(missing_ok=True)
