"""Saving what a job wrote to its image's WORKDIR, which would otherwise go with its container."""

import os
from pathlib import Path
from typing import Any

import trio

from meshpeer.peer.runtimes.docker.confinement import WORK
from meshpeer.peer.runtimes.image_workdir import CLASH_SUFFIX, SYSTEM_FOLDERS
from meshpeer.protocol.errors import MeshError

NAMES_AT_ONCE = 1000


async def move_changes(details: Any, work: Path) -> None:
    """Move them into the job's working directory, where its outputs are looked for.

    The container has stopped, and its writable layer holds just what it created or changed.
    """
    workdir = details["Config"]["WorkingDir"]
    if details["HostConfig"]["ReadonlyRootfs"] or workdir == WORK:
        return
    layer = Path(details["GraphDriver"]["Data"]["UpperDir"]).resolve()
    source = Path(layer, os.path.normpath(f"/{workdir}").lstrip("/"))
    if os.path.realpath(source) != str(source) or not source.is_dir():  # a job's link could lead anywhere
        return
    names = await trio.to_thread.run_sync(os.listdir, source)
    changed = [name for name in names if source != layer or name not in SYSTEM_FOLDERS]
    clashing = [name for name in changed if os.path.lexists(work / name)]
    for name in clashing:
        await _mv(["--no-target-directory", "--", name, str(work / f"{name}{CLASH_SUFFIX}")], source)
    others = sorted(set(changed) - set(clashing))
    for at in range(0, len(others), NAMES_AT_ONCE):
        await _mv([f"--target-directory={work}", "--", *others[at : at + NAMES_AT_ONCE]], source)


async def _mv(arguments: list[str], folder: Path) -> None:
    """Run mv, which follows no link, and can cross file systems and folders of any depth."""
    done = await trio.run_process(["mv", *arguments], cwd=folder, capture_stderr=True, check=False)
    if done.returncode:
        raise MeshError("it cannot keep the files that the job wrote to its image's WORKDIR")
