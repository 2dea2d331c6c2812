"""Fetching a job's inputs from the web into its buyer's store. It reaches only what the job itself could."""

import json
import re
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import httpx
import trio

from meshpeer.peer.concurrency import together
from meshpeer.peer.interfaces.runtime import UnusableSource
from meshpeer.peer.transfer.folder_sync import Progress
from meshpeer.peer.transfer.sources import Headers, Source, WrongRegion, list_files
from meshpeer.peer.transfer.store import SPARE_DISK_BYTES, holds
from meshpeer.peer.transfer.store_writer import StreamedBlob
from meshpeer.peer.transfer.web_client import WebClient
from meshpeer.peer.transfer.web_retries import Backoff, TransientError, asked_wait_s
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import Ip
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import FileError, MeshError, Refused
from meshpeer.protocol.manifest import Entry, Manifest, assemble, check_path
from meshpeer.protocol.messages import Download, Input
from meshpeer.protocol.text import format_bytes

AT_ONCE = 8
PAGE_BYTES = 8 * limits.MIB
LISTED_BYTES = 256 * limits.MIB
_ADVICE = {
    401: " (it needs a login)",
    403: " (it needs a login, or the link has expired)",
    404: " (not found)",
    429: " (too many requests)",
}


class WebDownloads:
    def __init__(self, may_reach: Callable[[Ip], bool]) -> None:
        self._may_reach = may_reach

    async def fetch(self, request: Download, store: Path, room_bytes: int, progress: Progress) -> Manifest:
        async with WebClient(self._may_reach) as client:
            return await Fetch(client, store, room_bytes, progress).run(request)


class Fetch:
    def __init__(self, client: WebClient, store: Path, room_bytes: int, progress: Progress) -> None:
        self._client = client
        self._store = store
        self._room_bytes = room_bytes
        self._progress = progress
        self._used = self._done = self._total = self._listed = 0
        self._wanted: list[tuple[str, bytes, Source]] = []
        self._paths: set[bytes] = set()  # folders too

    async def run(self, request: Download) -> Manifest:
        for each in request.inputs:
            async with _about(each.url):
                wanted_before = len(self._wanted)
                await list_files(each.url, request.env, self._read, partial(self._want, each))
                if len(self._wanted) == wanted_before:
                    raise UnusableSource("there are no files there")
        waiting = iter(self._wanted)
        entries: list[Entry] = []

        async def work() -> None:
            for url, path, source in waiting:
                async with _about(url):
                    size, content = await self._file_in_any_region(source)
                entries.append(Entry(path=path, kind="file", size=size, digest=content))

        await together([work] * AT_ONCE, first_fails=True)
        self._progress(self._done, self._done)
        return assemble(sorted(entries, key=lambda entry: entry.path))

    def _want(self, given: Input, source: Source) -> None:
        try:
            path = folder = check_path((given.path + b"/" + source.name.encode()).rstrip(b"/"))
        except ValueError as error:
            raise UnusableSource(str(error)) from None
        while folder and folder not in self._paths:
            self._paths.add(folder)
            self._note_listed(len(folder))
            folder = folder.rpartition(b"/")[0]
        self._note_listed(len(source.url) + len(str(source.version)) + len(str(source.sha256)))
        self._wanted.append((given.url, path, source))
        self._total += max(source.size or 0, 0)
        self._require_room(self._total)

    def _note_listed(self, size: int) -> None:
        self._listed += size
        if self._listed > LISTED_BYTES or max(len(self._paths), len(self._wanted)) > limits.MANIFEST_ENTRIES:
            raise UnusableSource(f"its list of files is too long: the limit is {limits.MANIFEST_ENTRIES:,}")

    def _require_room(self, size: int) -> None:
        if size > self._room_bytes:
            raise Refused(f"the inputs are over this lease's {format_bytes(self._room_bytes)} of disk")

    @asynccontextmanager
    async def _open(self, url: str, login: Headers, more: dict[str, str]) -> AsyncIterator[httpx.Response]:
        async with self._client.get(url, login, more) as response:
            if response.status_code not in (200, 206, 304):
                raise _failure(response)
            yield response

    async def _read(self, url: str, login: Headers) -> tuple[bytes, str | None]:
        backoff = Backoff()
        while True:
            try:
                return await self._read_once(url, login)
            except (httpx.TransportError, TransientError) as error:
                await backoff.wait_after(error)

    async def _read_once(self, url: str, login: Headers) -> tuple[bytes, str | None]:
        body = bytearray()
        async with self._open(url, login, {}) as response:
            async for data in response.aiter_raw():
                body += data
                self._note_listed(len(data) if len(body) <= PAGE_BYTES else LISTED_BYTES)
            return bytes(body), response.links.get("next", {}).get("url")

    async def _file_in_any_region(self, source: Source) -> tuple[int, bytes]:
        try:
            return await self._file(source)
        except WrongRegion as moved:
            if source.in_region is None:
                raise
            return await self._file(source.in_region(moved.region))

    async def _file(self, source: Source) -> tuple[int, bytes]:
        # A presigned link differs each time that it is made, and still names the same object.
        name = re.sub(r"(?i)[?&]x-(amz|goog)-[^&]*", "", source.url)
        note = self._store / f"url-{digest(name.encode()).hex()}"
        held = None
        with suppress(OSError, ValueError):
            version, size, content = json.loads(note.read_bytes())
            held = version if holds(self._store, bytes.fromhex(content), size) else None
        if held is None or held != source.version:
            with closing(StreamedBlob(self._store)) as blob:
                version = await self._download(source, blob, held)
                if held is None or version != held:
                    if source.sha256 not in (None, blob.sha256.hexdigest()):
                        raise UnusableSource("its SHA-256 is not the one that was named")
                    size, content = blob.size, blob.finish().hex()
                    note.write_text(json.dumps([version, size, content]))
                    return size, bytes.fromhex(content)
        self._total -= source.size or 0
        self._used += size
        self._require_room(self._used)
        note.touch()
        return size, bytes.fromhex(content)

    async def _download(self, source: Source, blob: StreamedBlob, held: str | None) -> str | None:
        """Download a file, resuming after failures, and return its version.

        If the server still has the version `held`, nothing is written.
        """
        mark = None  # the ETag or Last-Modified of the last response
        backoff = Backoff()
        is_size_counted = source.size is not None
        while True:
            more = {}
            before = blob.size
            if mark and 0 < blob.size < (source.size or 2**62):
                more = {"range": f"bytes={blob.size}-", "if-range": mark}
            elif held and not source.version:
                more = {"if-none-match" if held.endswith('"') else "if-modified-since": held}
            try:
                async with self._open(source.url, source.headers, more) as response:
                    mark = response.headers.get("etag") or response.headers.get("last-modified")
                    if response.status_code == 304 and held:
                        return held
                    if response.status_code != 206:
                        self._used -= blob.size
                        self._done -= blob.size
                        blob.restart()
                    elif not response.headers.get("content-range", "").startswith(f"bytes {blob.size}-"):
                        raise UnusableSource("the server sent another part than was asked for")
                    if not is_size_counted:
                        self._total += int(response.headers.get("content-length", 0))
                        is_size_counted = True
                    await self._take(response, blob)
                    whole = response.headers.get("content-range", "").rpartition("/")[2]
                    if response.status_code == 206 and whole != str(blob.size):
                        raise TransientError("the server sent only a part")
                    if source.size not in (None, blob.size):
                        raise TransientError("it is not of the size that was listed")
                    return source.version or (mark if mark != held else None)
            except (httpx.TransportError, TransientError) as error:
                if blob.size > before and "range" in more:  # it has made progress
                    backoff = Backoff()
                await backoff.wait_after(error)

    async def _take(self, response: httpx.Response, blob: StreamedBlob) -> None:
        async for data in response.aiter_raw(limits.CHUNK_BYTES):
            self._used += len(data)
            self._done += len(data)
            self._require_room(self._used)
            if len(data) + SPARE_DISK_BYTES > shutil.disk_usage(self._store).free:
                raise FileError("The disk has no room for the inputs.")
            await trio.to_thread.run_sync(blob.write, data)
            self._progress(self._done, max(self._total, self._done + 1))


def _failure(response: httpx.Response) -> Exception:
    status = response.status_code
    region = response.headers.get("x-amz-bucket-region", "")
    if status in (301, 400) and re.fullmatch(r"[a-z0-9-]{1,40}", region):
        return WrongRegion(region)
    message = f"the server answered {status}{_ADVICE.get(status, '')}"
    if status >= 500 or status in (408, 429):
        return TransientError(message, asked_wait_s(response.headers))
    return UnusableSource(message)


@asynccontextmanager
async def _about(url: str) -> AsyncIterator[None]:
    """Name the input in each error, without the parts that may be secret."""
    shown = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)
    try:
        yield
    except (httpx.LocalProtocolError, UnicodeEncodeError):  # their text would quote the login
        raise UnusableSource(
            f"{shown:.200}: it, or its login, has a character that HTTP cannot carry"
        ) from None
    except (UnusableSource, httpx.InvalidURL, ValueError) as error:
        raise UnusableSource(f"{shown:.200}: {error}") from None
    except (httpx.HTTPError, OSError, TransientError) as error:
        raise MeshError(f"it cannot download {shown:.200}: {str(error) or type(error).__name__}") from None
