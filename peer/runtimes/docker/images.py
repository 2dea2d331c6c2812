"""Pulling images within bounds, and clearing out those that we pulled."""

import json
import platform
import posixpath
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import docker
from pydantic import BaseModel, Field, TypeAdapter

from meshpeer.peer.config.keys import write_private
from meshpeer.peer.config.settings import DockerSettings
from meshpeer.peer.interfaces.runtime import ImageConfig, UnsuitableImage, UnusableSource, WrongArchitecture
from meshpeer.peer.runtimes.admission import allowed_image, listed, pull_failure, refuse_private
from meshpeer.peer.runtimes.docker.engine import Engine, EngineError
from meshpeer.peer.transfer.store import SPARE_DISK_BYTES
from meshpeer.protocol import limits
from meshpeer.protocol.architectures import architecture
from meshpeer.protocol.errors import FileError, MeshError
from meshpeer.protocol.images import HUB, Image, parse_image
from meshpeer.protocol.text import format_bytes

IN_USE_S = limits.FUNDING_S + 60  # the longest time between a pull and the start of its container
VOLUMES = 16
# These registries report a digest only for an image that the repository really holds.
HONEST_REGISTRIES = (HUB, "ghcr.io", "nvcr.io", "quay.io", "gcr.io", "public.ecr.aws")


def declared_volumes(image_config: Any) -> list[str]:
    """List the paths of an image's volumes, each spelt in the one way that Docker compares."""
    paths = set()
    for path in image_config.get("Volumes") or ():
        plain = posixpath.normpath(f"/{path.lstrip('/')}")
        if not path.startswith("/") or plain == "/" or plain.split("/")[1] == "proc":
            raise UnusableSource(f"its VOLUME {path!r:.60} is not a folder that can be mounted")
        paths.add(plain)
    return sorted(paths)


class Known(BaseModel):
    ours: bool  # only what we pulled is ever evicted
    # The repositories under whose names it may be run. None means any, for an image pulled with no login.
    repositories: list[str] | None
    used: float = Field(default_factory=time.time)


_INDEX = TypeAdapter(dict[str, Known])


class Images:
    def __init__(self, engine: Engine, settings: DockerSettings, index: Path) -> None:
        self._engine = engine
        self._settings = settings
        self._index = index
        self._known = _INDEX.validate_json(index.read_bytes()) if index.exists() else {}

    async def pull(
        self, reference: str | None, login: str | None, progress: Callable[[int, int], None]
    ) -> str:
        settings = self._settings
        api = self._engine.api
        image = allowed_image(reference, settings)
        if listed(image, settings.local_images):
            with suppress(EngineError):
                return self._require_runnable(await self._inspect(str(image)))
        if reference:
            await refuse_private(image.registry, settings)
        user, _, password = (login or "").partition(":")
        # Always pass credentials, even empty ones. Otherwise the SDK would send the operator's logins.
        auth = {"username": user, "password": password, "serveraddress": image.registry} if login else {}
        try:
            # Ask the registry each time, with this buyer's login. A pull by digest would use the cache.
            described = await self._engine.call(lambda: api.inspect_distribution(str(image), auth))
            self._require_architecture([each["architecture"] for each in described["Platforms"] or ()])
            pinned = image._replace(version=described["Descriptor"]["digest"])
            found = await self._fetch(pinned, auth, progress)
        except EngineError as error:
            raise pull_failure(str(error)) from None
        known = self._known[found["Id"]]
        # A stranger's registry can claim the digest of an image that is already here.
        vouched = not reference or image.registry in HONEST_REGISTRIES
        if not (vouched or known.repositories is None or image.repository in known.repositories):
            raise UnsuitableImage(
                "it holds that image as a private one, and will not run it under another name"
            )
        known.used = time.time()
        if found["Size"] > settings.max_image:
            await self._evict(found["Id"])
            raise self._too_large()
        return self._require_runnable(found)

    def _require_runnable(self, found: Any) -> str:
        """Check an image that is on the engine, and return its id."""
        self._require_architecture([found["Architecture"]])
        volumes = declared_volumes(found["Config"] or {})
        if len(volumes) > VOLUMES:
            raise UnsuitableImage(f"the image declares over {VOLUMES} volumes")
        # Docker fills each volume before we can measure it, and through links each could get the whole image.
        if (len(volumes) - 1) * found["Size"] > self._settings.max_image:
            raise UnsuitableImage("the image is too large for the number of volumes that it declares")
        return str(found["Id"])

    def _require_architecture(self, built_for: list[str]) -> None:
        """Refuse an image for another CPU. Docker would pull it, and the job would then fail to start."""
        ours = architecture(platform.machine())
        named = sorted(set(built_for) - {"", "unknown"})  # an attestation is listed as unknown
        if named and ours not in named:
            raise WrongArchitecture(f"the image is for {' or '.join(named):.100}, and its CPU is {ours}")

    def has(self, image: str) -> bool:
        return image in self._known

    async def config(self, image: str) -> ImageConfig:
        config = (await self._inspect(image))["Config"] or {}
        return ImageConfig(
            entrypoint=config.get("Entrypoint") or (),
            command=config.get("Cmd") or (),
            workdir=config.get("WorkingDir") or "/",
        )

    async def _fetch(self, image: Image, auth: dict[str, str], progress: Callable[[int, int], None]) -> Any:
        with suppress(EngineError):
            found = await self._inspect(str(image))
            if found["Id"] in self._known:
                return found
        abandoned = threading.Event()
        try:
            before = {each["Id"]: each for each in await self._engine.call(self._engine.api.images)}
            await self._engine.call(lambda: self._download(image, auth, progress, abandoned))
            found = await self._inspect(str(image))
        finally:
            abandoned.set()
        image_id = found["Id"]
        if image_id in before:
            known = _operators_image(before[image_id])
        else:
            known = Known(ours=True, repositories=[image.repository] if auth else None)
        self._known.setdefault(image_id, known)
        self._save()
        return found

    async def _inspect(self, name: str) -> Any:
        return await self._engine.call(lambda: self._engine.api.inspect_image(name))

    def _too_large(self) -> MeshError:
        return UnsuitableImage(f"the image is over its limit of {format_bytes(self._settings.max_image)}")

    def _download(
        self,
        image: Image,
        auth: dict[str, str],
        progress: Callable[[int, int], None],
        abandoned: threading.Event,
    ) -> None:
        api = self._engine.api
        layers = {}  # the bytes done and the total bytes of each layer
        # The SDK's `pull` hides the response, and only closing that makes the engine stop.
        response = api.post(
            api._url("/images/create"),
            params={"fromImage": image.repository, "tag": image.version},
            headers={"X-Registry-Auth": docker.auth.encode_header(auth)},
            stream=True,
            timeout=limits.PULL_S,
        )
        with closing(response):
            api._raise_for_status(response)
            for event in map(json.loads, response.iter_lines(None)):
                status = event.get("status", "")
                detail = event.get("progressDetail") or {}
                if "error" in event:
                    raise EngineError(event["error"])
                if status == "Downloading":
                    current = detail.get("current", 0)
                    layers[event["id"]] = current, max(detail.get("total", 0), current)
                    done, total = map(sum, zip(*layers.values(), strict=True))
                    progress(min(done, total - 1), total)
                    if total > self._settings.max_image:
                        raise self._too_large()
                if abandoned.is_set() or shutil.disk_usage(self._index.parent).free < 4 * SPARE_DISK_BYTES:
                    raise MeshError("its disk has no room for the image")

    def _save(self) -> None:
        try:
            write_private(self._index, _INDEX.dump_json(self._known))
        except OSError as error:
            raise FileError(f"Cannot write {self._index.name}: {error.strerror}.") from None

    async def _evict(self, image_id: str) -> None:
        api = self._engine.api
        with suppress(EngineError):
            in_use = await self._engine.call(lambda: api.containers(all=True, filters={"ancestor": image_id}))
            if not in_use and image_id in self._known and self._known[image_id].ours:
                await self._engine.call(lambda: api.remove_image(image_id, force=True))
                self._known.pop(image_id, None)

    async def tidy(self) -> None:
        """Evict the least recently used images that exceed the cache's size.

        A shared layer is counted once for each image, so the quota errs on the safe side.
        """
        sizes = {image["Id"]: image["Size"] for image in await self._engine.call(self._engine.api.images)}
        kept = 0
        for image_id, known in sorted(self._known.items(), key=lambda pair: -pair[1].used):
            if known.ours:
                kept += sizes.get(image_id, 0)
            idle = time.time() - known.used > IN_USE_S
            if idle and image_id not in sizes:
                self._known.pop(image_id, None)
            elif idle and kept > self._settings.image_cache:
                await self._evict(image_id)
        self._save()


def _operators_image(listing: Any) -> Known:
    """Make the index entry for an image that was on the engine before we pulled it."""
    names = (name for name in listing["RepoDigests"] or () if not name.startswith("<"))
    return Known(ours=False, repositories=[parse_image(name).repository for name in names])
