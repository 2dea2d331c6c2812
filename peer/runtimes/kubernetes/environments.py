"""Environments on a cluster. Each is built in a pod, and kept on the provider's volume as one archive."""

import shutil
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO

from meshpeer.peer.interfaces.runtime import Environment, EnvironmentStore, Task
from meshpeer.peer.runtimes.kubernetes import environment_archive
from meshpeer.peer.runtimes.kubernetes.pod import LeasePod
from meshpeer.peer.runtimes.kubernetes.pod_rpc import PackEnvironment, UnpackEnvironment
from meshpeer.peer.transfer.store import make_room
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.messages import Done

ARCHIVE = "environment.tar"


class PodEnvironments(EnvironmentStore):
    takes_time_to_ready = True

    def __init__(self, pod_of: Callable[[Task], LeasePod], *, has_writable_root: bool) -> None:
        self._pod_of = pod_of
        self._has_writable_root = has_writable_root

    async def base(self, task: Task) -> str:
        return f"{await self._pod_of(task).image_id()} {self._has_writable_root}"

    async def send_sources(self, build: Task, environment: Environment) -> None:
        """Give the pod the files that the build may read, which are all that the folder holds so far."""
        with closing(await self._pod_of(build).call(UnpackEnvironment())) as link:
            await environment_archive.send(link, partial(environment_archive.pack, environment.folder, None))
            await link.receive(Done)

    async def keep(self, build: Task, environment: Environment) -> int | None:
        pod = self._pod_of(build)
        path = environment.folder / ARCHIVE
        try:
            with closing(await pod.call(PackEnvironment())) as link, path.open("wb") as file:
                copy = partial(_copy_while_there_is_room, to=file, folder=environment.folder)
                await environment_archive.receive(link, copy, pod.most_stored_bytes)
        except (FileError, OSError):  # our volume is full, and the pod has the environment all the same
            return None
        return path.stat().st_size

    async def make_ready(self, task: Task, environment: Environment) -> bool:
        path = environment.folder / ARCHIVE
        if not path.exists():
            return False
        with closing(await self._pod_of(task).call(UnpackEnvironment())) as link, path.open("rb") as file:
            await environment_archive.send(link, partial(shutil.copyfileobj, file))
            await link.receive(Done)
        return True

    async def forget(self, folder: Path) -> None:
        """Do nothing, since the archive is in the folder."""


def _copy_while_there_is_room(source: BinaryIO, to: BinaryIO, folder: Path) -> None:
    while data := source.read(limits.CHUNK_BYTES):
        make_room(folder, len(data))
        to.write(data)
