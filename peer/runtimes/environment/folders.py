"""Environments that are kept as folders of this machine."""

from pathlib import Path

import trio

from meshpeer.peer.interfaces.runtime import Environment, EnvironmentStore, Task


class FolderEnvironments(EnvironmentStore):
    """A runtime adds `base`, and whatever it keeps beside the folder."""

    async def keep(self, build: Task, environment: Environment) -> int:
        command = ["du", "-sk", str(environment.folder)]
        done = await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)
        return 1024 * int(done.stdout.partition(b"\t")[0] or 0)

    async def make_ready(self, task: Task, environment: Environment) -> bool:
        return environment.folder.is_dir()

    async def forget(self, folder: Path) -> None:
        pass
