"""The command and the variables with which a runtime builds an environment, or runs a job in one."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshpeer.peer.interfaces.runtime import Environment
from meshpeer.protocol.scripts import script_command

IN_CONTAINER = "/mesh/env"
SCRIPTS = Path(__file__).parent


def own_uv() -> str:
    from uv import find_uv_bin  # only now, since a pod has the program and not its package

    return find_uv_bin()


def install_tools(folder: Path, uv: str | None = None) -> None:
    """Copy the scripts and uv into a new environment, so that it works after any upgrade. Blocking."""
    for name in (".tools", "bin", "src", "home"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in ("build.sh", "enter.sh", "layer.py"):
        shutil.copyfile(SCRIPTS / name, folder / ".tools" / name)
    shutil.copy(uv or own_uv(), folder / "bin/uv")


def command_in(environment: Environment, path: str, command: Sequence[str], *, keeps_root: bool) -> list[str]:
    """Return what to run: the build, or else the job's `command`. The job sees the environment at `path`."""
    recipe = environment.recipe
    if not environment.is_built:
        setup = script_command(recipe.setup) if recipe.setup else []
        root = "kept" if keeps_root else "read-only"
        return ["sh", f"{path}/.tools/build.sh", root, recipe.requirements or "", *setup]
    return ["sh", f"{path}/.tools/enter.sh", *command]


def with_layer(env: Mapping[str, str], path: str) -> dict[str, str]:
    """Put the Python and the commands of a layer (see layer.py) first."""
    search_path = f"{path}/bin:{path}/inherited:{env['PATH']}"
    return {**env, "PATH": search_path, "MESH_PYTHON": f"{path}/bin/python"}


def with_environment(env: Mapping[str, str], path: str, workdir: str) -> dict[str, str]:
    return with_layer(env, path) | {"MESH_ENV": path, "MESH_WORKDIR": workdir}
