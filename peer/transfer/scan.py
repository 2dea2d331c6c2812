"""Turning a folder into a manifest."""

import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from itertools import compress
from pathlib import Path

from pathspec import GitIgnoreSpec

from meshpeer.peer.transfer.confine import Confined
from meshpeer.peer.transfer.store import Store, take_in
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.manifest import Entry, Manifest, check_path


def _any_of(globs: bytes) -> re.Pattern[bytes]:
    """One pattern, since each of a dataset's files is tried. A folder's name ends in a slash."""
    return re.compile(b"(%s)/?" % re.escape(globs).replace(rb"\*", b".*").replace(rb"\ ", b"|"), re.DOTALL)


IGNORE_FILES = (b".gitignore", b".meshignore")  # the later one wins
# A host can read all that it is sent. `!name` in .meshignore sends one of these all the same.
CREDENTIALS = _any_of(
    b".env .env.* *.env .envrc .netrc .pypirc .npmrc .git-credentials credentials credentials.json "
    b"kaggle.json keys.json .ssh/ .aws/ .kube/ .gnupg/ id_rsa id_ecdsa id_ed25519 *.pem *.key *.p12 *.pfx"
)
HARMLESS = b".env.example", b"example.env", b"credentials/"
# A snapshot keeps code and configuration, which people edit while a job is queued, and no second dataset.
KEPT_FILE_BYTES, KEPT_LARGE_BYTES = 16 * limits.MIB, 32 * limits.MIB
_MAY_BE_KEY = re.compile(rb"([^/]+/)?(\.*[^/.]+|[^/]+\.(json|txt))")
LEFT_OUT_SHOWN = 20
SETTLED_NS = 2_000_000_000  # a file younger than the coarsest timestamps could change unseen

Hashes = dict[tuple[int, ...], bytes]
Rules = list[tuple[bytes, GitIgnoreSpec, bool]]  # the folder, its rules, and whether they are .meshignore's


def sendable(path: bytes) -> bytes:
    try:
        return check_path(path)
    except ValueError as error:
        raise FileError(f"Cannot send {os.fsdecode(path)!r:.100}: {error}.") from None


class Scan:
    """With `keep`, small files are copied there. With `room_bytes` too, all are, up to that much."""

    def __init__(
        self,
        root: Path,
        hashes: Hashes,
        keep: Path | None = None,
        private: Path | None = None,
        *,
        room_bytes: int | None = None,
        but: Path | None = None,
        ignoring: bool = False,
        check_cancelled: Callable[[], None] = lambda: None,
    ):
        self._root = root
        self._hashes = hashes
        self._store = Store(keep, packing=room_bytes is None) if keep else None
        self._assumed: list[Entry] = []  # to be in the store, since their hashes were known
        self._ignoring, self._check_cancelled = ignoring, check_cancelled
        self._large_bytes = 0
        self._room_bytes = room_bytes
        self._private = private and private.stat()
        self._left_out: list[str] = []
        self._skipped = os.fsencode(but.relative_to(root)) if but and but.is_relative_to(root) else None

    def manifest(self) -> Manifest:
        entries: dict[bytes, Entry] = {}
        size = 0
        with closing(Confined(self._root)) as root, closing(self._store) if self._store else nullcontext():
            for entry in self._walk(root, b"", []):
                self._check_cancelled()
                entries[entry.path] = entry
                size += entry.size
                if len(entries) > limits.MANIFEST_ENTRIES or size > limits.FOLDER_BYTES:
                    raise FileError(f"The folder has over {limits.MANIFEST_ENTRIES:,} files, or over 1 TiB.")
            if store := self._store:
                for entry in compress(self._assumed, store.missing(self._assumed)):
                    size, digest = _read(root, entry.path, entry.size, store)
                    entries[entry.path] = entry.model_copy(update={"size": size, "digest": digest})
                store.flush()
        kept = []
        for entry in entries.values():
            target = entries.get(entry.target)
            if entry.kind != "link" or entry.target == b"" or (target and target.kind != "link"):
                kept.append(entry)
            else:
                self._leave_out(entry.path, "a link to something that is not sent")
        if (more := len(self._left_out) - LEFT_OUT_SHOWN) > 0:
            self._left_out[LEFT_OUT_SHOWN:] = [f"{more} more"]
        return Manifest(entries=tuple(kept), left_out=tuple(self._left_out))

    def _leave_out(self, path: bytes, why: str) -> None:
        self._left_out.append(f"{path.decode(errors='replace')} ({why})")

    def _walk(self, root: Confined, folder: bytes, rules: Rules) -> Iterator[Entry]:
        prefix = folder + b"/" if folder else b""
        fd = root.folder(folder)
        children = {name: os.lstat(name, dir_fd=fd) for name in sorted(map(os.fsencode, os.listdir(fd)))}
        for name in IGNORE_FILES if self._ignoring else ():
            if name in children and stat.S_ISREG(children[name].st_mode):
                rules = [*rules, (prefix, _read_rules(root, prefix + name), name == b".meshignore")]
        for name, info in children.items():
            path = prefix + name
            if self._ignoring and (
                name == b".git" or path == self._skipped or self._ignored(root, path, info, rules)
            ):
                continue
            sendable(path)
            if stat.S_ISDIR(info.st_mode):
                yield Entry(path=path, kind="folder")
                yield from self._walk(root, path, rules)
            elif stat.S_ISREG(info.st_mode):
                if self._room_bytes is not None:
                    self._room_bytes -= info.st_size
                    if self._room_bytes < 0:
                        raise FileError("The folder grew too large to copy.")
                yield self._file(root, path, info)
            elif stat.S_ISLNK(info.st_mode) and not os.access(name, os.F_OK, dir_fd=root.folder(folder)):
                self._leave_out(path, "a broken link")  # or a chain too long for realpath
            elif stat.S_ISLNK(info.st_mode):
                base = os.path.realpath(os.fsencode(self._root))
                target = os.path.relpath(os.path.realpath(os.path.join(base, path)), base)
                yield Entry(path=path, kind="link", target=b"" if target == b"." else target)
            else:
                self._leave_out(path, "not a regular file")

    def _ignored(self, root: Confined, path: bytes, info: os.stat_result, rules: Rules) -> bool:
        if self._private and os.path.samestat(info, self._private):
            self._leave_out(path, "meshpeer's own keys and state")
            return True
        tail = "/" if stat.S_ISDIR(info.st_mode) else ""
        for prefix, spec, named in reversed(rules):
            verdict = spec.check_file(os.fsdecode(path[len(prefix) :]) + tail).include
            if verdict or (verdict is False and named):
                return verdict
            if verdict is False:
                break
        name = path.rpartition(b"/")[2] + tail.encode()
        if secret := bool(CREDENTIALS.fullmatch(name) and name not in HARMLESS) or _is_private_key(
            root, path, info
        ):
            self._leave_out(path, "looks like a credential; list it with a ! in .meshignore to send it")
        return secret

    def _keeps(self, size: int) -> bool:
        if self._room_bytes is not None or size <= limits.LARGE_FILE_BYTES:
            return True
        if keeps := size <= KEPT_FILE_BYTES and self._large_bytes + size <= KEPT_LARGE_BYTES:
            self._large_bytes += size
        return keeps

    def _file(self, root: Confined, path: bytes, info: os.stat_result) -> Entry:
        key = (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        store = self._store if self._keeps(info.st_size) else None
        known, settled = self._hashes.get(key), time.time_ns() - info.st_ctime_ns > SETTLED_NS
        size, digest = (info.st_size, known) if known else _read(root, path, info.st_size, store)
        entry = Entry(path=path, kind="file", size=size, digest=digest, executable=bool(info.st_mode & 0o100))
        if known and store:
            self._assumed.append(entry)
        elif settled:
            self._hashes[key] = digest
        return entry


def _read(root: Confined, path: bytes, most: int, store: Store | None) -> tuple[int, bytes]:
    fd = root.open(path)
    try:
        return take_in(fd, most, store)
    finally:
        os.close(fd)


def _is_private_key(root: Confined, path: bytes, info: os.stat_result) -> bool:
    """Under any name. Only near the top, so that a dataset's many small files are not read for this."""
    if info.st_size > 8192 or not (_MAY_BE_KEY.fullmatch(path) and stat.S_ISREG(info.st_mode)):
        return False
    with root.read(path) as file:
        return b"PRIVATE KEY-----" in file.readall()


def _read_rules(root: Confined, path: bytes) -> GitIgnoreSpec:
    with root.read(path) as file:
        lines = file.readall().decode("utf-8-sig", "surrogateescape").splitlines()
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise FileError(f"Cannot use {os.fsdecode(path)}: {error}.") from None
