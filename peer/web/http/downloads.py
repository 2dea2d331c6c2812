"""Answers that stream the contents of files."""

from collections.abc import AsyncIterator, Iterable
from contextlib import closing
from pathlib import Path

from meshpeer.peer.interfaces.files import Files
from meshpeer.protocol.manifest import Entry


async def contents(
    files: Files, root: Path, store: Path | None, entries: Iterable[Entry], head: bytes = b""
) -> AsyncIterator[bytes]:
    if head:
        yield head
    with closing(files.source(root, store, [entry for entry in entries if entry.size])) as source:
        while data := await source.read():
            yield data
