"""Environments in Docker. The packages are in a folder, and what a setup script changed is in an image."""

import os
import shlex
from functools import partial
from pathlib import Path
from typing import NamedTuple

from docker.types import DriverConfig, Mount

from meshpeer.peer.interfaces.runtime import Environment, Task
from meshpeer.peer.runtimes.docker.confinement import WORK, give_to
from meshpeer.peer.runtimes.docker.container import Container
from meshpeer.peer.runtimes.docker.engine import Engine, EngineError
from meshpeer.peer.runtimes.environment.commands import (
    IN_CONTAINER,
    command_in,
    install_tools,
    with_environment,
)
from meshpeer.peer.runtimes.environment.folders import FolderEnvironments

REPOSITORY = "meshpeer-environment"
VARIABLES = "/mesh/output/variables"
READ_VARIABLES = ["sh", "-c", f'. {VARIABLES} && rm {VARIABLES} && exec "$@"', "meshpeer"]


class Plan(NamedTuple):
    """The parts of a container that an environment changes."""

    image: str | None
    command: list[str]
    env: dict[str, str]
    mounts: list[Mount]


class DockerEnvironments(FolderEnvironments):
    def __init__(self, engine: Engine, *, has_writable_root: bool) -> None:
        self._engine = engine
        self._has_writable_root = has_writable_root

    def _image_of(self, environment: Environment) -> str | None:
        """Name the image that holds the setup script's changes, if it can have made any."""
        if self._has_writable_root and environment.recipe.setup:
            return f"{REPOSITORY}:{environment.folder.name}"
        return None

    def add_to(self, plan: Plan, task: Task, owner: tuple[int, int], container: Container) -> Plan:
        """Make the container build the task's environment, or run in it. Blocking."""
        environment = task.environment
        assert environment
        image = self._image_of(environment)
        env = with_environment(plan.env, IN_CONTAINER, WORK)
        command = command_in(environment, IN_CONTAINER, plan.command, keeps_root=self._has_writable_root)
        if environment.is_built:
            mount = self._mount_built(task, environment, owner)
            return Plan(image or plan.image, command, env, [*plan.mounts, mount])
        install_tools(environment.folder)
        give_to(environment.folder, owner)
        container.also_measured = environment.folder
        if image:
            container.on_success = partial(self._commit, container.name, image)
        # Docker copies a container's variables into an image that is made of it, and some are secrets.
        hidden = {name: env.pop(name) for name in (*task.env, "PATH") if name in env}
        lines = (f"export {name}={shlex.quote(value)}\n" for name, value in hidden.items())
        (task.folder / "output/variables").write_text("".join(lines))
        mount = Mount(IN_CONTAINER, str(environment.folder), "bind")
        return Plan(plan.image, [*READ_VARIABLES, *command], env, [*plan.mounts, mount])

    def _mount_built(self, task: Task, environment: Environment, owner: tuple[int, int]) -> Mount:
        """Mount a built environment so that the job cannot change it for later jobs. Blocking."""
        if task.trial or not self._has_writable_root:
            return Mount(IN_CONTAINER, str(environment.folder), "bind", read_only=True)
        changes, scratch = task.folder / "env-changes", task.folder / "env-scratch"
        for folder in (changes, scratch):
            folder.mkdir(exist_ok=True)
        os.chown(changes, *owner)
        layers = f"lowerdir={environment.folder},upperdir={changes},workdir={scratch}"
        options = {"type": "overlay", "device": "overlay", "o": layers}
        return Mount(IN_CONTAINER, "", "volume", no_copy=True, driver_config=DriverConfig("local", options))

    def _commit(self, container: str, image: str) -> None:
        """Make an image of a build's container. Blocking. The SDK's own call gives up on a large one."""
        api = self._engine.api
        repository, _, tag = image.partition(":")
        wanted = {"container": container, "repo": repository, "tag": tag}
        api._raise_for_status(api._post_json(api._url("/commit"), {}, params=wanted, timeout=None))

    async def base(self, task: Task) -> str:
        return f"{task.image} {self._has_writable_root}"

    async def keep(self, build: Task, environment: Environment) -> int:
        size_bytes = await super().keep(build, environment)
        if image := self._image_of(environment):
            size_bytes += (await self._engine.call(lambda: self._engine.api.history(image)))[0]["Size"]
        return size_bytes

    async def make_ready(self, task: Task, environment: Environment) -> bool:
        if image := self._image_of(environment):
            try:
                await self._engine.call(lambda: self._engine.api.inspect_image(image))
            except EngineError:  # as after `docker system prune`
                return False
        return await super().make_ready(task, environment)

    async def forget(self, folder: Path) -> None:
        image = f"{REPOSITORY}:{folder.name}"
        try:
            await self._engine.call(lambda: self._engine.api.remove_image(image, noprune=True))
        except EngineError as error:
            if error.status != 404:
                raise
