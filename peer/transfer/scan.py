"""Turning a user's folder into the manifest of an upload. Blocking."""

import os
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from itertools import compress
from pathlib import Path

from meshpeer.peer.transfer.confine import Confined
from meshpeer.peer.transfer.listing import stat_of
from meshpeer.peer.transfer.store import Store, take_in
from meshpeer.peer.transfer.upload_rules import UploadRules
from meshpeer.peer.transfer.walk import Walk
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.manifest import Entry, Manifest, check_path, shorten_notes

# A snapshot keeps code and configuration, which people edit while a job is queued, and no second dataset.
KEPT_FILE_BYTES, KEPT_LARGE_BYTES = 16 * limits.MIB, 32 * limits.MIB
SETTLED_NS = 2_000_000_000  # a file younger than the coarsest timestamps could change unseen

Hashes = dict[tuple[int, ...], bytes]


def sendable(path: bytes) -> bytes:
    try:
        return check_path(path)
    except ValueError as error:
        raise FileError(f"Cannot send {os.fsdecode(path)!r:.100}: {error}.") from None


class Scan:
    """With `keep`, small files are copied to that store. `hashes` spares reading a file twice."""

    def __init__(
        self,
        root: Path,
        rules: UploadRules,
        hashes: Hashes,
        keep: Path | None = None,
        check_cancelled: Callable[[], None] = lambda: None,
    ):
        self._root, self._rules, self._hashes = root, rules, hashes
        self._store = Store(keep, packing=True) if keep else None
        self._assumed: list[Entry] = []  # to be in the store, since their hashes were known
        self._check_cancelled = check_cancelled
        self._large_bytes = 0

    def manifest(self) -> Manifest:
        entries: dict[bytes, Entry] = {}
        with closing(Confined(self._root)) as root, closing(self._store) if self._store else nullcontext():
            walk = self._walk(root)
            for path, info in walk.found.items():
                entries[path] = self._entry(root, path, info, walk.targets.get(path, b""))
            if store := self._store:
                for entry in compress(self._assumed, store.missing(self._assumed)):
                    size, digest = self._read(root, entry.path, entry.size, store)
                    entries[entry.path] = entry.model_copy(update={"size": size, "digest": digest})
                store.flush()
        notes = shorten_notes(sorted([*self._rules.left_out, *walk.left_out]))
        return Manifest(entries=tuple(entries.values()), left_out=notes)

    def _walk(self, root: Confined) -> Walk:
        """A folder that cannot be sent whole is refused here, before any file is read."""
        walk = Walk(root, self._check_cancelled)
        walk.run(self._rules.select, limits.MANIFEST_ENTRIES + 1)
        for error in walk.unreadable:
            raise error
        for path in walk.unsendable:
            sendable(path)
        if not walk.fits:
            raise FileError(f"The folder has over {limits.MANIFEST_ENTRIES:,} files, or over 1 TiB.")
        walk.resolve_links([os.fsencode(os.path.realpath(self._root))])
        return walk

    def _keeps(self, size: int) -> bool:
        if size <= limits.LARGE_FILE_BYTES:
            return True
        if keeps := size <= KEPT_FILE_BYTES and self._large_bytes + size <= KEPT_LARGE_BYTES:
            self._large_bytes += size
        return keeps

    def _entry(self, root: Confined, path: bytes, info: os.stat_result, target: bytes) -> Entry:
        found = stat_of(info, target)
        if found.kind != "file":
            return found.entry(path)
        key = (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        store = self._store if self._keeps(info.st_size) else None
        known, settled = self._hashes.get(key), time.time_ns() - info.st_ctime_ns > SETTLED_NS
        size, digest = (info.st_size, known) if known else self._read(root, path, info.st_size, store)
        entry = found.entry(path, size, digest)
        if known and store:
            self._assumed.append(entry)
        elif settled:
            self._hashes[key] = digest
        return entry

    def _read(self, root: Confined, path: bytes, most: int, store: Store | None) -> tuple[int, bytes]:
        fd = root.open(path)
        try:
            return take_in(fd, most, store, self._check_cancelled)
        finally:
            os.close(fd)
