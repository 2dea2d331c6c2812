"""From an input's URL to the HTTP requests for its files: plain, S3, or the Hugging Face hub."""

import hmac
import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree

from meshpeer.peer.interfaces.runtime import UnusableSource

Headers = Callable[[str], dict[str, str]]  # makes the headers for a URL, at the time of the request
Get = Callable[[str, Headers], Awaitable[tuple[bytes, str | None]]]  # the body, and the next page's URL


class Source(NamedTuple):
    name: str  # under the input's path; empty if the input is this one file
    url: str
    headers: Headers
    size: int | None = None
    version: str | None = None  # from a listing, which spares a request for what is cached
    sha256: str | None = None


def sign_s3(env: Mapping[str, str], url: str, now: datetime | None = None) -> dict[str, str]:
    """Make the AWS Signature Version 4 headers for a GET. The URL's query must be sorted and escaped."""
    key = env.get("AWS_ACCESS_KEY_ID")
    secret = env.get("AWS_SECRET_ACCESS_KEY")
    if not (key and secret):
        return {}
    parts = urlsplit(url)
    stamp = (now or datetime.now(UTC)).strftime("%Y%m%dT%H%M%SZ")
    body_hash = sha256().hexdigest()
    headers = {"host": parts.netloc, "x-amz-content-sha256": body_hash, "x-amz-date": stamp}
    if token := env.get("AWS_SESSION_TOKEN"):
        headers["x-amz-security-token"] = token
    names = ";".join(headers)
    scope = [stamp[:8], _region(env), "s3", "aws4_request"]
    request = ["GET", parts.path or "/", parts.query, *map(":".join, headers.items()), "", names, body_hash]
    request_hash = sha256("\n".join(request).encode()).hexdigest()
    string_to_sign = "\n".join(["AWS4-HMAC-SHA256", stamp, "/".join(scope), request_hash])
    signing_key = f"AWS4{secret}".encode()
    for part in scope:
        signing_key = hmac.digest(signing_key, part.encode(), "sha256")
    signature = hmac.digest(signing_key, string_to_sign.encode(), "sha256")
    credential = f"Credential={key}/{'/'.join(scope)},SignedHeaders={names},Signature={signature.hex()}"
    del headers["host"]
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {credential}"}


def _region(env: Mapping[str, str]) -> str:
    return env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"


async def _s3(address: str, env: Mapping[str, str], get: Get) -> AsyncGenerator[Source, None]:
    bucket, _, key = address.partition("/")
    if endpoint := env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL"):
        base = f"{endpoint.rstrip('/')}/{quote(bucket)}"
    elif "." in bucket:  # the wildcard certificate does not cover a name with dots
        base = f"https://s3.{_region(env)}.amazonaws.com/{quote(bucket)}"
    else:
        base = f"https://{quote(bucket)}.s3.{_region(env)}.amazonaws.com"
    headers = partial(sign_s3, env)
    query = {"list-type": "2", "prefix": key}
    if key and not key.endswith("/"):
        yield Source("", f"{base}/{quote(key)}", headers)
        return
    while True:
        body, _ = await get(f"{base}/?{urlencode(sorted(query.items()), quote_via=quote)}", headers)
        page = ElementTree.fromstring(body.decode().replace("<!", "<_"))  # so that no entity can be declared
        for item in page.iterfind("{*}Contents"):
            name, size, tag = (item.findtext(f"{{*}}{field}", "") for field in ("Key", "Size", "ETag"))
            if not name.endswith("/"):
                yield Source(name.removeprefix(key), f"{base}/{quote(name)}", headers, int(size), tag or None)
        token = page.findtext("{*}NextContinuationToken")
        if not token:
            break
        query["continuation-token"] = token


async def _hub(address: str, env: Mapping[str, str], get: Get) -> AsyncGenerator[Source, None]:
    parts = re.fullmatch(
        r"(?:(datasets|spaces|models)/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*?))?/?", address
    )
    if not parts:
        raise UnusableSource("write it like hf://OWNER/MODEL or hf://datasets/OWNER/NAME@REVISION/PATH")
    kind = parts[1] or "models"
    repo = parts[2]
    revision = quote(unquote(parts[3] or "main"), "")
    path = parts[4] or ""
    hub = (env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    token = env.get("HF_TOKEN")

    def headers(url: str) -> dict[str, str]:
        return {"authorization": f"Bearer {token}"} if token and url.startswith(f"{hub}/") else {}

    kind_prefix = "" if kind == "models" else f"{kind}/"
    base = f"{hub}/{kind_prefix}{repo}/resolve/{revision}"
    page: str | None = f"{hub}/api/{kind}/{repo}/tree/{revision}?recursive=true"
    while page:
        body, page = await get(page, headers)
        for item in json.loads(body):
            name = item["path"]
            if item["type"] == "file" and (not path or name == path or name.startswith(f"{path}/")):
                pin = (item.get("lfs") or {}).get("oid")
                under = name.removeprefix(path).lstrip("/")
                yield Source(under, f"{base}/{quote(name)}", headers, int(item["size"]), item.get("oid"), pin)


async def list_files(url: str, env: Mapping[str, str], get: Get, take: Callable[[Source], None]) -> None:
    """List the files at a URL. `take` gets each as it is listed, so it can refuse a list that is too long."""
    scheme, _, address = url.partition("://")
    if scheme in ("http", "https"):
        url, _, fragment = url.partition("#")
        pin = fragment.removeprefix("sha256=").lower() if fragment.startswith("sha256=") else None
        take(Source("", url, lambda _: {}, version=pin, sha256=pin))
        return
    env = {name: value.strip() for name, value in env.items()}
    list_sources = _s3 if scheme == "s3" else _hub
    empty = True
    try:
        async with aclosing(list_sources(address, env, get)) as sources:
            async for source in sources:
                take(source)
                empty = False
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, ElementTree.ParseError):
        raise UnusableSource("the server's answer is not a list of files") from None
    if empty:
        raise UnusableSource("there are no files there")
