"""The dashboard's files. They hold no data, so they need no token."""

import re
from base64 import b64encode
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from fastapi.responses import FileResponse

from meshpeer.peer.web.http.failures import failure

STATIC = Path(__file__).parents[1] / "static"
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_ALWAYS = [
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class Pages:
    @cached_property
    def _files(self) -> dict[str, Path]:
        named = {f"/{path.relative_to(STATIC)}": path for path in STATIC.rglob("*") if path.is_file()}
        return named | {"/": STATIC / "index.html", "/docs": STATIC / "explorer.html"}

    @cached_property
    def _policy(self) -> bytes:
        """The pages' content security policy. Only our own files and the import map may run as scripts.

        So a stranger's text could not run, even if it became markup.
        """
        (imports,) = re.findall(
            rb'"importmap">(.*?)</script>', (STATIC / "index.html").read_bytes(), re.DOTALL
        )
        return (
            b"default-src 'none'; script-src 'self' 'sha256-%s'; style-src 'self' 'unsafe-inline'; "
            b"img-src 'self' blob: data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
            b"frame-ancestors 'none'"
        ) % b64encode(sha256(imports).digest())

    def headers(self, *, is_page: bool) -> list[tuple[bytes, bytes]]:
        policy = self._policy if is_page else b"default-src 'none'; sandbox"
        caching = b"no-cache" if is_page else b"no-store"
        return [*_ALWAYS, (b"content-security-policy", policy), (b"cache-control", caching)]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        path = self._files.get(scope["path"])
        if path and scope["method"] in ("GET", "HEAD"):
            await FileResponse(path, media_type=_TYPES.get(path.suffix, "text/plain"))(scope, receive, send)
        else:
            await failure(404, "Not Found")(scope, receive, send)
