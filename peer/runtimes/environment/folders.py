"""Environments that are kept as folders of this machine."""

from pathlib import Path

from meshpeer.peer.interfaces.runtime import Environment, EnvironmentStore, Task
from meshpeer.peer.transfer.disk_use import folder_bytes


class FolderEnvironments(EnvironmentStore):
    """A runtime adds `base`, and whatever it keeps beside the folder."""

    async def keep(self, build: Task, environment: Environment) -> int:
        return await folder_bytes(environment.folder)

    async def make_ready(self, task: Task, environment: Environment) -> bool:
        return environment.folder.is_dir()

    async def forget(self, folder: Path) -> None:
        pass
