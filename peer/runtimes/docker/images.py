"""Pulling images within bounds, and clearing out those that we pulled."""

import json
import logging
import platform
import posixpath
import threading
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import docker

from meshpeer.peer.config.settings import DockerSettings
from meshpeer.peer.interfaces.runtime import ImageConfig, UnsuitableImage, UnusableSource, WrongArchitecture
from meshpeer.peer.runtimes.admission import (
    NO_SUCH_IMAGE,
    allowed_image,
    listed,
    pull_failure,
    refuse_private,
)
from meshpeer.peer.runtimes.docker.engine import Engine, EngineError
from meshpeer.peer.runtimes.docker.image_index import ImageIndex, Known
from meshpeer.peer.runtimes.registry import RegistryError, find_digest
from meshpeer.peer.transfer.disk_use import disk_space
from meshpeer.peer.transfer.folder_sync import Progress
from meshpeer.peer.transfer.store import SPARE_DISK_BYTES
from meshpeer.protocol import limits
from meshpeer.protocol.architectures import architecture
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.images import HUB, Image, parse_image
from meshpeer.protocol.text import format_bytes

log = logging.getLogger(__name__)

IN_USE_S = limits.FUNDING_S + 60  # the longest time between a pull and the start of its container
VOLUMES = 16
LEAST_FREE_BYTES = 4 * SPARE_DISK_BYTES
UNPACKED_TIMES = 4  # the room that a pull may need, as a multiple of what it downloads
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


class _NoRoom(UnsuitableImage):
    def __init__(self, wanted_bytes: int) -> None:
        super().__init__("its disk has no room for the image")
        self.wanted_bytes = wanted_bytes


def _auth(registry: str, login: str | None) -> dict[str, str]:
    """Always pass credentials, even empty ones. Otherwise the SDK would send the operator's own logins."""
    user, _, password = (login or "").partition(":")
    return {"username": user, "password": password, "serveraddress": registry} if login else {}


class Images:
    def __init__(self, engine: Engine, engine_info: Any, settings: DockerSettings, index: Path) -> None:
        self.settings = settings
        self.find_digest = find_digest
        self._engine = engine
        self._folder = Path(engine_info["DockerRootDir"])
        registries = engine_info["RegistryConfig"]["IndexConfigs"]
        self._insecure = {name for name, config in registries.items() if not config["Secure"]}
        self._known = ImageIndex(index)

    async def _ask_digest(self, image: Image, login: str | None) -> str:
        """Raises UnusableSource if this login may not have the image, and another MeshError for an outage."""
        try:
            return await self.find_digest(image, login, self.settings, image.registry in self._insecure)
        except RegistryError as error:
            if error.status in (401, 403, 404):
                raise UnusableSource(NO_SUCH_IMAGE) from None
            if error.status == 429:
                raise UnsuitableImage(f"{image.registry} limits its rate of pulls") from None
        # The engine may have a proxy or a certificate that we lack.
        return str((await self._describe(image, login))["Descriptor"]["digest"])

    async def _describe(self, image: Image, login: str | None) -> Any:
        """Have the engine read the image's manifest, which Docker Hub counts as a pull."""
        auth = _auth(image.registry, login)
        try:
            return await self._engine.call(lambda: self._engine.api.inspect_distribution(str(image), auth))
        except EngineError as error:
            raise pull_failure(str(error)) from None

    async def _cached(self, image_id: str | None) -> Any:
        with suppress(EngineError):  # as after `docker image prune`
            return image_id and await self._inspect(image_id)

    async def _obtain(self, image: Image, login: str | None, progress: Progress) -> Any:
        """Ask the registry each time, with this buyer's login. While it is out, its last answer holds."""
        try:
            pinned = image._replace(version=await self._ask_digest(image, login))
        except UnusableSource:
            self._known.forget(image, login)
            raise
        except MeshError:
            if found := await self._cached(self._known.last_answer(image, login)):
                return found
            raise
        found = await self._cached(self._known.pulled_as(pinned)) or await self._pull(pinned, login, progress)
        self._known.remember(image, login, found["Id"])
        return found

    def _operators_login(self, registry: str) -> str | None:
        path = self.settings.login_files.get(registry)
        try:
            return Path(path).read_text().strip() if path else None
        except OSError as error:
            log.warning("cannot read %s: %s", path, error.strerror)
            return None

    async def _pull(self, pinned: Image, login: str | None, progress: Progress) -> Any:
        """The registry has just given this digest to `login`. So with no login, the image is public."""
        mirror = None if login else self.settings.mirrors.get(pinned.registry)
        if mirror:
            try:
                return await self._fetch(
                    pinned, pinned._replace(registry=mirror), None, progress, is_public=True
                )
            except MeshError as error:
                log.warning("the mirror %s gave no %s: %s", mirror, pinned, error)
        pulling_login = login or self._operators_login(pinned.registry)
        return await self._fetch(pinned, pinned, pulling_login, progress, is_public=not login)

    async def pull(self, reference: str | None, login: str | None, progress: Progress) -> str:
        settings = self.settings
        image = allowed_image(reference, settings)
        if listed(image, settings.local_images):
            with suppress(EngineError):
                return self._require_runnable(await self._inspect(str(image)))
        if reference:
            await refuse_private(image.registry, settings)
        found = await self._obtain(image, login, progress)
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
        if (len(volumes) - 1) * found["Size"] > self.settings.max_image:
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

    async def _fetch(
        self, pinned: Image, source: Image, login: str | None, progress: Progress, *, is_public: bool
    ) -> Any:
        described = await self._describe(source, login)
        self._require_architecture([each["architecture"] for each in described["Platforms"] or ()])
        try:
            before = {each["Id"]: each for each in await self._engine.call(self._engine.api.images)}
            try:
                await self._download_now(source, login, progress)
            except _NoRoom as error:
                await self._evict_idle(self.settings.image_cache, error.wanted_bytes, IN_USE_S)
                await self._download_now(source, login, progress)
            found = await self._inspect(str(source))
        except EngineError as error:
            raise pull_failure(str(error)) from None
        if found["Id"] in before:
            known = _operators_image(before[found["Id"]])
        else:
            known = Known(ours=True, repositories=None if is_public else [pinned.repository])
        digests = self._known.setdefault(found["Id"], known).digests
        digests[:] = dict.fromkeys([*digests, str(pinned)])
        self._known.save()
        return found

    async def _download_now(self, image: Image, login: str | None, progress: Progress) -> None:
        abandoned = threading.Event()
        auth = _auth(image.registry, login)
        try:
            await self._engine.call(lambda: self._download(image, auth, progress, abandoned))
        finally:
            abandoned.set()

    async def _inspect(self, name: str) -> Any:
        return await self._engine.call(lambda: self._engine.api.inspect_image(name))

    def _too_large(self) -> MeshError:
        return UnsuitableImage(f"the image is over its limit of {format_bytes(self.settings.max_image)}")

    def _download(
        self,
        image: Image,
        auth: dict[str, str],
        progress: Progress,
        abandoned: threading.Event,
    ) -> None:
        api = self._engine.api
        layers: dict[str, tuple[int, int]] = {}  # the bytes done and the total bytes of each layer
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
                wanted_bytes = UNPACKED_TIMES * sum(total for _, total in layers.values()) + LEAST_FREE_BYTES
                if "no space left" in event.get("error", ""):
                    raise _NoRoom(wanted_bytes)
                if "error" in event:
                    raise EngineError(event["error"])
                if status == "Downloading":
                    current = detail.get("current", 0)
                    layers[event["id"]] = current, max(detail.get("total", 0), current)
                    done, total = map(sum, zip(*layers.values(), strict=True))
                    progress(min(done, total - 1), total)
                    if total > self.settings.max_image:
                        raise self._too_large()
                if abandoned.is_set():
                    return
                if disk_space(self._folder).free_bytes < LEAST_FREE_BYTES:
                    raise _NoRoom(wanted_bytes)

    async def _evict(self, image_id: str) -> None:
        api = self._engine.api
        with suppress(EngineError):
            in_use = await self._engine.call(lambda: api.containers(all=True, filters={"ancestor": image_id}))
            if not in_use and image_id in self._known and self._known[image_id].ours:
                await self._engine.call(lambda: api.remove_image(image_id, force=True))
                self._known.pop(image_id, None)

    async def _sizes(self) -> dict[str, int]:
        """A shared layer is counted once for each image, so the quota errs on the safe side."""
        listing = await self._engine.call(partial(self._engine.api.images, all=True))
        return {image["Id"]: image["Size"] for image in listing}

    async def cached_bytes(self) -> int:
        sizes = await self._sizes()
        return sum(sizes.get(image_id, 0) for image_id, known in self._known.items() if known.ours)

    async def _evict_idle(self, quota_bytes: int, wanted_free_bytes: int, idle_s: float) -> None:
        """Evict the least recently used images, until they fit the quota and the disk has that much free."""
        sizes = await self._sizes()
        held_bytes = await self.cached_bytes()
        for image_id, known in sorted(self._known.items(), key=lambda pair: pair[1].used):
            if time.time() - known.used <= idle_s:
                break
            if image_id not in sizes:
                self._known.pop(image_id, None)
            elif held_bytes > quota_bytes or disk_space(self._folder).free_bytes < wanted_free_bytes:
                await self._evict(image_id)
                if image_id not in self._known:
                    held_bytes -= sizes[image_id]
        self._known.save()

    async def tidy(self, *, everything: bool) -> None:
        space = disk_space(self._folder)
        wanted_free_bytes = space.free_bytes + space.shortfall_bytes if space.shortfall_bytes else 0
        if everything:
            await self._evict_idle(0, 0, 0)
        else:
            await self._evict_idle(self.settings.image_cache, wanted_free_bytes, IN_USE_S)


def _operators_image(listing: Any) -> Known:
    """Make the index entry for an image that was on the engine before we pulled it."""
    names = (name for name in listing["RepoDigests"] or () if not name.startswith("<"))
    return Known(ours=False, repositories=[parse_image(name).repository for name in names])
