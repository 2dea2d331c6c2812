"""Fetching a job's inputs from the web into its buyer's store. It reaches only what the job itself could."""

import json
import re
import shutil
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import cached_property
from pathlib import Path

import httpx
import trio

from meshpeer.peer.bell import together
from meshpeer.peer.transfer.exchange import Progress
from meshpeer.peer.transfer.sources import Headers, Source, list_files
from meshpeer.peer.transfer.store import SPARE_DISK_BYTES, Inflow, holds
from meshpeer.peer.world import UnusableSource
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import Ip, is_metadata, plain_ip
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import FileError, MeshError, Refused
from meshpeer.protocol.manifest import Entry, Manifest, assemble, check_path
from meshpeer.protocol.messages import Download
from meshpeer.protocol.text import format_bytes

AT_ONCE, REDIRECTS, TRIES = 8, 10, 4
LISTING_BYTES = 32 * limits.MIB
_ADVICE = {
    401: " (it needs a login)",
    403: " (it needs a login, or the link has expired)",
    404: " (not found)",
}


class Passing(MeshError):
    """Another try, or another host, may do better."""


class WebDownloads:
    def __init__(self, may_reach: Callable[[Ip], bool]) -> None:
        self._may_reach = may_reach

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def fetch(self, request: Download, store: Path, room_bytes: int, progress: Progress) -> Manifest:
        async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
            return await Fetch(transport, self._may_reach, store, room_bytes, progress).run(request)


class Fetch:
    def __init__(
        self,
        transport: httpx.AsyncHTTPTransport,
        may_reach: Callable[[Ip], bool],
        store: Path,
        room_bytes: int,
        progress: Progress,
    ) -> None:
        self._transport, self._may_reach, self._store, self._progress = transport, may_reach, store, progress
        self._room_bytes = room_bytes
        self._used = self._done = self._total = 0

    async def run(self, request: Download) -> Manifest:
        wanted, entries = list[tuple[str, bytes, Source]](), list[Entry]()
        for each in request.inputs:
            async with _about(each.url):
                for source in await list_files(each.url, request.env, self._read):
                    wanted.append(
                        (each.url, check_path((each.path + b"/" + source.name.encode()).rstrip(b"/")), source)
                    )
                if len(wanted) > limits.MANIFEST_ENTRIES:
                    raise UnusableSource(f"it has over {limits.MANIFEST_ENTRIES:,} files")
        self._total, waiting = sum(source.size or 0 for _, _, source in wanted), iter(wanted)
        self._require_room(self._total)

        async def work() -> None:
            for url, path, source in waiting:
                async with _about(url):
                    size, content = await self._file(source)
                entries.append(Entry(path=path, kind="file", size=size, digest=content))

        await together([work] * AT_ONCE, first_fails=True)
        return assemble(sorted(entries, key=lambda entry: entry.path))

    def _require_room(self, size: int) -> None:
        if size > self._room_bytes:
            raise Refused(f"the inputs are over this lease's {format_bytes(self._room_bytes)} of disk")

    async def _send(self, url: httpx.URL, headers: dict[str, str]) -> httpx.Response:
        """The name is looked up once, and what is checked is what is dialled."""
        if url.scheme not in ("http", "https") or not url.host:
            raise UnusableSource("it leads to something other than HTTP")
        found = [
            plain_ip(str(each[4][0])) for each in await trio.socket.getaddrinfo(url.raw_host, None, type=1)
        ]
        if not (allowed := [ip for ip in found if not is_metadata(ip) and self._may_reach(ip)]):
            raise UnusableSource("it leads to a private address, which this host's jobs may not reach")
        headers = {
            "host": url.netloc.decode(),
            "user-agent": "meshpeer",
            "accept-encoding": "identity",
            **headers,
        }
        options = {
            "sni_hostname": url.raw_host.decode(),
            "timeout": httpx.Timeout(limits.REPLY_S, connect=10).as_dict(),
        }
        for ip in sorted(allowed, key=lambda ip: ip.version)[:4]:
            request = httpx.Request("GET", url.copy_with(host=str(ip)), headers=headers, extensions=options)
            if url.userinfo:
                request = next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
            try:
                return await self._transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                failure = error
        raise failure

    @asynccontextmanager
    async def _open(self, url: str, login: Headers, more: dict[str, str]) -> AsyncIterator[httpx.Response]:
        first = at = httpx.URL(url)
        for _ in range(REDIRECTS):
            same_site = (at.scheme, at.netloc) == (first.scheme, first.netloc)
            response = await self._send(at, (login(str(at)) if same_site else {}) | more)
            try:
                if response.has_redirect_location:
                    at = at.join(response.headers["location"])
                    continue
                if (status := response.status_code) not in (200, 206, 304):
                    failure = Passing if status >= 500 or status in (408, 429) else UnusableSource
                    raise failure(f"the server answered {status}{_ADVICE.get(status, '')}")
                yield response
                return
            finally:
                await response.aclose()
        raise UnusableSource(f"it redirects over {REDIRECTS} times")

    async def _read(self, url: str, login: Headers) -> tuple[bytes, str | None]:
        body = bytearray()
        async with self._open(url, login, {}) as response:
            async for data in response.aiter_raw():
                body += data
                if len(body) > LISTING_BYTES:
                    raise UnusableSource("its list of files is too long")
            return bytes(body), response.links.get("next", {}).get("url")

    async def _file(self, source: Source) -> tuple[int, bytes]:
        # A presigned link differs each time that it is made, and still names the same object.
        name = re.sub(r"(?i)[?&]x-(amz|goog)-[^&]*", "", source.url)
        note, held = self._store / f"url-{digest(name.encode()).hex()}", None
        with suppress(OSError, ValueError):
            version, size, content = json.loads(note.read_bytes())
            held = version if holds(self._store, bytes.fromhex(content), size) else None
        if held is None or held != source.version:
            with closing(Inflow(self._store)) as inflow:
                if (version := await self._download(source, inflow, held)) != held or held is None:
                    if source.sha256 not in (None, inflow.sha256.hexdigest()):
                        raise UnusableSource("its SHA-256 is not the one that was named")
                    size, content = inflow.size, inflow.finish().hex()
                    note.write_text(json.dumps([version, size, content]))
                    return size, bytes.fromhex(content)
        self._total -= source.size or 0
        self._used += size
        self._require_room(self._used)
        note.touch()
        return size, bytes.fromhex(content)

    async def _download(self, source: Source, inflow: Inflow, held: str | None) -> str | None:
        """Returns the version that is there. If that is the one held, nothing was written."""
        mark, failures = None, 0
        while True:
            more, before = {}, inflow.size
            if inflow.size and mark:
                more = {"range": f"bytes={inflow.size}-", "if-range": mark}
            elif held and not source.version:
                more = {"if-none-match" if held.endswith('"') else "if-modified-since": held}
            try:
                async with self._open(source.url, source.headers, more) as response:
                    mark = response.headers.get("etag") or response.headers.get("last-modified")
                    if response.status_code == 304 and held:
                        return held
                    if response.status_code != 206:
                        self._used, self._done = self._used - inflow.size, self._done - inflow.size
                        inflow.restart()
                    elif not response.headers.get("content-range", "").startswith(f"bytes {inflow.size}-"):
                        raise UnusableSource("the server sent another part than was asked for")
                    if source.size is None and not failures:
                        self._total += int(response.headers.get("content-length", 0))
                    await self._take(response, inflow)
                    return source.version or (mark if mark != held else None)
            except (httpx.TransportError, Passing):
                failures = 1 if inflow.size > before and mark else failures + 1
                if failures == TRIES:
                    raise
                await trio.sleep(0.2 * failures**2)

    async def _take(self, response: httpx.Response, inflow: Inflow) -> None:
        async for data in response.aiter_raw(limits.CHUNK_BYTES):
            self._used, self._done = self._used + len(data), self._done + len(data)
            self._require_room(self._used)
            if len(data) + SPARE_DISK_BYTES > shutil.disk_usage(self._store).free:
                raise FileError("The disk has no room for the inputs.")
            await trio.to_thread.run_sync(inflow.write, data)
            self._progress(self._done, max(self._total, self._done))


@asynccontextmanager
async def _about(url: str) -> AsyncIterator[None]:
    """Name the input in each error, without the parts that may be secret."""
    shown = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)
    try:
        yield
    except (UnusableSource, httpx.InvalidURL, ValueError) as error:
        raise UnusableSource(f"{shown:.200}: {error}") from None
    except (httpx.HTTPError, OSError, Passing) as error:
        raise MeshError(f"it cannot download {shown:.200}: {str(error) or type(error).__name__}") from None
