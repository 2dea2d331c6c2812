"""Undoing what a job did to a folder. Blocking, and only for a folder in which nothing runs."""

import os
import shutil
import stat
import subprocess
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from meshpeer.peer.transfer.checkout import checkout
from meshpeer.protocol.manifest import Manifest


def remove(path: Path, keep: Collection[str] = ()) -> None:
    for target in [child for child in path.glob("*") if child.name not in keep] if keep else [path]:
        if target.is_symlink() or not target.is_dir():
            target.unlink(missing_ok=True)
            continue
        with suppress(RecursionError):
            shutil.rmtree(target, ignore_errors=True)
        if target.exists():  # a job can leave folders that are read-only, or nested too deep for Python
            for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
                subprocess.run([*command, str(target)], stderr=subprocess.DEVNULL)


def reclaim(folder: Path) -> None:
    try:
        mode = os.lstat(folder).st_mode
    except FileNotFoundError:
        return folder.mkdir()
    if not stat.S_ISDIR(mode):
        folder.unlink()
        folder.mkdir()
    elif mode & 0o700 != 0o700:
        folder.chmod(mode | 0o700)
    return None


def _stamp(path: bytes) -> object:
    """Not the time of the last change of owner, which each container's start makes."""
    try:
        info = os.lstat(path)
    except FileNotFoundError:
        return None
    return (
        info.st_mode
        if stat.S_ISDIR(info.st_mode)
        else (info.st_mode, info.st_ino, info.st_size, info.st_mtime_ns)
    )


def revert(store: Path, manifest: Manifest, root: Path, stamps: dict[bytes, object]) -> None:
    base, changed = os.fsencode(root) + b"/", []
    if not stamps:
        stamps.update((entry.path, _stamp(base + entry.path)) for entry in manifest.entries)

    def drop_strays(prefix: bytes) -> None:
        for name in os.listdir(base + prefix):
            if prefix + name not in stamps:
                remove(root / os.fsdecode(prefix + name))

    drop_strays(b"")
    for entry in manifest.entries:  # a folder comes before its children, so no link is ever followed
        if _stamp(base + entry.path) != stamps[entry.path]:
            remove(root / os.fsdecode(entry.path))
            changed.append(entry)
        elif entry.kind == "folder":
            drop_strays(entry.path + b"/")
    if changed:
        checkout(store, Manifest.model_construct(entries=tuple(changed)), root)
        stamps.update((entry.path, _stamp(base + entry.path)) for entry in changed)
