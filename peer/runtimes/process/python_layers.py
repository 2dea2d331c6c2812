"""A Python of its own for each lease, so that a job's `pip install` changes nothing that others use."""

import os
import secrets
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import trio

from meshpeer.peer.interfaces.runtime import Task
from meshpeer.peer.runtimes.environment.commands import SCRIPTS
from meshpeer.peer.runtimes.environment.folders import FolderEnvironments
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import MeshError

LEASE_LAYER = ".python"  # in the lease's folder, which is the job's home
_NOT_COPIED = shutil.ignore_patterns("inherited", "include", "[Aa]ctivate*")


def _copy_layer(template: Path, layer: Path) -> None:
    """Copy the few files that make a virtual environment. Its many commands are shared."""
    shutil.copytree(template, layer, symlinks=True, ignore=_NOT_COPIED, copy_function=shutil.copyfile)
    (layer / "inherited").symlink_to(template / "inherited")


async def _make_template(python: Path, template: Path) -> None:
    unfinished = template.with_name(f"{template.name}-{secrets.token_hex(4)}")
    command = [str(python), str(SCRIPTS / "layer.py"), "create", str(unfinished)]
    done = await trio.run_process(command, env={}, capture_stdout=True, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        last_line = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        raise MeshError(f"its Python cannot make a virtual environment: {last_line:.200}")
    with suppress(OSError):  # another lease may have made it meanwhile
        unfinished.rename(template)
    shutil.rmtree(unfinished, ignore_errors=True)


class PythonLayers(FolderEnvironments):
    def __init__(self, search_path: str, templates: Path) -> None:
        found = shutil.which("python3", path=search_path)
        self._python = Path(found) if found else None
        self._templates = templates

    async def base(self, task: Task) -> str:
        return self._fingerprint()

    def _fingerprint(self) -> str:
        """Name the host's Python with its packages. Installing or removing one changes a folder's time."""
        if self._python is None:
            return "none"
        prefix = self._python.parent.parent
        folders = [self._python.parent, *prefix.glob("lib/python3*/*-packages")]
        times = [os.stat(folder).st_mtime_ns for folder in folders]
        return digest(f"{self._python}{times}".encode()).hex()[:16]

    async def layer_for(self, task: Task) -> Path | None:
        """Return the lease's layer, on top of its environment or the host's Python, if there is either."""
        layer = task.folder / LEASE_LAYER
        if layer.exists():  # from an earlier trial
            return layer
        if task.environment:
            python, template = task.environment.folder / "bin/python", task.environment.folder / ".template"
        elif self._python:
            python, template = self._python, self._templates / self._fingerprint()
        else:
            return None
        if not template.exists():
            if not python.exists():
                return None
            await _make_template(python, template)  # which takes far longer than a short job does
        _copy_layer(template, layer)
        return layer
