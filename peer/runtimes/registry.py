"""Asking a registry for an image's digest or its configuration, by the OCI distribution API."""

import base64
import platform
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar
from urllib.request import parse_http_list, parse_keqv_list

import httpx
import trio
from pydantic import BaseModel, Field

from meshpeer.peer.config.settings import ContainerSettings
from meshpeer.peer.interfaces.runtime import ImageConfig, UnsuitableImage, UnusableSource
from meshpeer.peer.runtimes.admission import is_public
from meshpeer.peer.transfer.web_client import WebClient
from meshpeer.protocol import limits
from meshpeer.protocol.architectures import architecture
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.images import HUB, Image

Document = TypeVar("Document", bound=BaseModel)
Answer = TypeVar("Answer")

ANSWER_S = 15
HUB_API = "registry-1.docker.io"
DOCUMENT_BYTES = 4 * limits.MIB
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class RegistryError(MeshError):
    """`status` is that of the registry's answer, if it gave one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Platform(BaseModel):
    os: str = ""
    architecture: str = ""


class _Descriptor(BaseModel):
    digest: str = Field(pattern=r"^\w+:[0-9a-f]+$")
    platform: _Platform = _Platform()


class _Manifest(BaseModel):
    """An image's manifest has `config`. An index has `manifests`, one for each platform."""

    config: _Descriptor | None = None
    manifests: list[_Descriptor] = []


class _Execution(BaseModel):
    entrypoint: list[str] | None = Field(None, alias="Entrypoint")
    command: list[str] | None = Field(None, alias="Cmd")
    workdir: str | None = Field(None, alias="WorkingDir")


class _Configuration(BaseModel):
    config: _Execution | None = None


class _Token(BaseModel):
    token: str = ""
    access_token: str = ""


def _require_success(response: httpx.Response) -> None:
    if response.status_code != 200:
        raise RegistryError(f"the answer was {response.status_code}", response.status_code)


async def _parse(response: httpx.Response, kind: type[Document]) -> Document:
    _require_success(response)
    body = bytearray()
    async for data in response.aiter_raw():
        body += data
        if len(body) > DOCUMENT_BYTES:
            raise ValueError("the answer is too large")
    return kind.model_validate_json(body)


class _Repository:
    def __init__(self, client: WebClient, scheme: str, image: Image, login: str | None) -> None:
        self._client = client
        self._image = image
        self._url = f"{scheme}://{HUB_API if image.registry == HUB else image.registry}/v2/{image.path}"
        self._login = {"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
        self._authorization: dict[str, str] | None = None

    async def _authorize(self, challenge: str) -> dict[str, str]:
        """Answer a registry's 401: with the login itself, or with a token from the server that it names."""
        scheme, _, rest = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return self._login
        given = parse_keqv_list(parse_http_list(rest))
        query = {"service": given.get("service", ""), "scope": f"repository:{self._image.path}:pull"}
        url = httpx.URL(given.get("realm", "")).copy_merge_params(query)
        async with self._client.get(str(url), lambda _: self._login, {}) as response:
            granted = await _parse(response, _Token)
        return {"authorization": f"Bearer {granted.token or granted.access_token}"}

    @asynccontextmanager
    async def _request(self, method: str, path: str) -> AsyncIterator[httpx.Response]:
        accept = {"accept": ", ".join(MANIFEST_TYPES)}
        send = partial(self._client.get, f"{self._url}/{path}", lambda _: self._authorization or {}, accept)
        async with send(method) as response:
            if response.status_code != 401 or self._authorization is not None:
                yield response
                return
        self._authorization = await self._authorize(response.headers.get("www-authenticate", ""))
        async with send(method) as response:
            yield response

    async def _read(self, path: str, kind: type[Document]) -> Document:
        async with self._request("GET", path) as response:
            return await _parse(response, kind)

    async def digest(self) -> str:
        async with self._request("HEAD", f"manifests/{self._image.version}") as response:
            _require_success(response)
            return _Descriptor(digest=response.headers["docker-content-digest"]).digest

    async def config(self) -> ImageConfig:
        manifest = await self._read(f"manifests/{self._image.version}", _Manifest)
        ours = _Platform(os="linux", architecture=architecture(platform.machine()))
        if chosen := next((each for each in manifest.manifests if each.platform == ours), None):
            manifest = await self._read(f"manifests/{chosen.digest}", _Manifest)
        if manifest.config is None:
            raise ValueError(f"it has no manifest for {ours.architecture}")
        found = (await self._read(f"blobs/{manifest.config.digest}", _Configuration)).config
        if found is None:
            return ImageConfig((), (), "/")
        return ImageConfig(found.entrypoint or (), found.command or (), found.workdir or "/")


async def _ask(
    image: Image,
    login: str | None,
    settings: ContainerSettings,
    question: Callable[[_Repository], Awaitable[Answer]],
    *,
    is_insecure: bool = False,
) -> Answer:
    """A registry that the operator listed may have a private address, and may speak plain HTTP."""
    is_listed = image.registry in settings.private_registries
    with trio.move_on_after(ANSWER_S):
        async with WebClient(lambda ip: is_listed or is_public(ip, settings)) as client:
            for scheme in ("https", "http") if is_listed or is_insecure else ("https",):
                try:
                    return await question(_Repository(client, scheme, image, login))
                except httpx.ConnectError:
                    continue
                except (httpx.HTTPError, httpx.InvalidURL, OSError, LookupError):
                    raise RegistryError("the exchange failed") from None  # its text could quote the login
                except (ValueError, UnusableSource) as error:
                    raise RegistryError(str(error).partition("\n")[0][:200]) from None
    raise RegistryError("it cannot connect")


async def read_image_config(image: Image, login: str | None, settings: ContainerSettings) -> ImageConfig:
    try:
        return await _ask(image, login, settings, _Repository.config)
    except RegistryError as error:
        raise UnsuitableImage(
            f"it cannot read the image's ENTRYPOINT from {image.registry}: {error}"
        ) from None


async def find_digest(image: Image, login: str | None, settings: ContainerSettings, is_insecure: bool) -> str:
    """Ask which image the name means to this login. A HEAD does not count towards Docker Hub's limit."""
    return await _ask(image, login, settings, _Repository.digest, is_insecure=is_insecure)
