"""A record of the folders that outputs went to, so that a later upload can leave the outputs out. Blocking.

Such a folder may hold the user's own files too. They are those that it held before a delivery and that no
earlier delivery wrote, and those that were made or changed after the last delivery ended.
"""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from blake3 import blake3

RECORDS = "out-folders"  # in meshpeer's home, with one file for each folder
SCRATCH_PREFIX = b".meshpeer-"  # of the folder that a download is written to first
MAX_RECORDS = 256
SAME_DELIVERY_NS = 10 * 10**9  # a job's deliveries this close share one walk, as a sweep's trials do
MAX_OWN_FILES = 1000  # a folder with more is the user's own, and is not recorded


@dataclass(frozen=True)
class _Record:
    inode: int  # differs if the folder was deleted and made again
    job: str  # whose delivery was the last
    ended_ns: int  # when that delivery ended
    own_files: list[str]  # as of then, by their paths in the folder


@contextmanager
def delivering(home: Path | None, out: Path, job: str) -> Iterator[None]:
    """Record that what is written to or moved within `out` meanwhile is a job's outputs.

    It raises no OSError of its own, since a delivery matters more than its record.
    """
    folder = os.fsencode(os.path.realpath(out))
    record_path = home / RECORDS / _record_name(folder) if home else None
    own_files = _own_files_before_delivery(folder, _load(record_path, folder), job) if record_path else []
    try:
        yield
    finally:
        with suppress(OSError):
            if record_path and len(own_files) > MAX_OWN_FILES:
                record_path.unlink(missing_ok=True)
            elif record_path:
                _save(record_path, _Record(os.stat(folder).st_ino, job, time.time_ns(), own_files))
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


def _own_files_before_delivery(folder: bytes, record: _Record | None, job: str) -> list[str]:
    if record is None:
        return [path for path, _ in islice(_files_in(folder), MAX_OWN_FILES + 1)]
    if record.job == job and time.time_ns() < record.ended_ns + SAME_DELIVERY_NS:
        return record.own_files
    return _own_files(dict(_files_in(folder)), record)


def _own_files(files: dict[str, os.stat_result], record: _Record) -> list[str]:
    known = set(record.own_files)
    return [path for path, info in files.items() if path in known or info.st_ctime_ns > record.ended_ns]


def _files_in(folder: bytes) -> Iterator[tuple[str, os.stat_result]]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(SCRATCH_PREFIX)]
        for name in names:
            path = os.path.join(parent, name)
            with suppress(OSError):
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
