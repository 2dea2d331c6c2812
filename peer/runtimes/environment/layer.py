"""Makes a layer: a virtual environment that also has all the packages of the Python that runs this script.

Installing into a layer leaves that Python as it is. The script runs in a job's image, by path, so it uses
only the standard library of Python 3.8.

    layer.py create FOLDER        run by the Python underneath
    layer.py add-stubs            run by the layer's Python, before uv installs into it
    layer.py finish REQUIREMENTS  run by the layer's Python, afterwards
    layer.py redirect-editables   run last, by the Python that the job will use
"""

from __future__ import annotations

import json
import os
import re
import shutil
import site
import sys
import sysconfig
import venv
from importlib import metadata, util
from pathlib import Path

STUB_MARK = "meshpeer-stub"
UNDER_FILE = "under"  # names the prefix of the Python underneath
START_UP_FILE = "zz-meshpeer.pth"  # Python reads such files in order, and the layer's own must come first
_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?")
# A script names its Python in its first line. If that path is long, it does so in its second.
_RUN_BY_PYTHON = re.compile(rb"#!\s*/\S*/python[\d.]*\s|#!/bin/sh\n'''exec' .*python")
_NEED_THEIR_OWN_PREFIX = "conda", "mamba"
# This is valid in both sh and Python. `sys.argv[0]` stays the wrapper, so a command that runs the commands
# beside it, as `jupyter` does, runs their wrappers.
_WRAPPER = """#!/bin/sh
'''exec' {python} "$0" "$@"
'''
import os, sys
__file__ = {script!r}
sys.path[0] = os.path.dirname(os.path.realpath(__file__))
with open(__file__, "rb") as _file:
    _code = compile(_file.read(), __file__, "exec")
exec(_code)
"""
_FIRST_PACKAGES = "[each.endswith('-packages') for each in sys.path + ['-packages']].index(True)"
# A login shell, conda's `activate` or an ENTRYPOINT may run the Python underneath. This gives it the layer.
_SITE_CUSTOMIZE = f"""import importlib.machinery, os, site, sys
if sys.prefix == {{under!r}}:
    sys.path.insert({_FIRST_PACKAGES}, {{own!r}})
    site.addsitedir({{own!r}})
_others = [each for each in sys.path if each != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
if _hidden and _hidden.loader:
    exec(_hidden.loader.get_code("sitecustomize"))
"""


def _site_packages(layer: Path) -> Path:
    return next(layer.glob("lib/*/site-packages"))


def _write_script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


def _wrap_commands(into: Path) -> None:
    """Make commands such as pip and torchrun run in the layer, though their first line names this Python."""
    into.mkdir(exist_ok=True)
    python = f'"${{MESH_PYTHON:-{sys.executable}}}"'
    folders = [Path(sys.executable).parent, Path(sysconfig.get_path("scripts"))]
    if site.ENABLE_USER_SITE:
        folders.append(Path(site.getuserbase(), "bin"))
    for script in (path for folder in folders for path in folder.glob("*")):
        if script.name.startswith(_NEED_THEIR_OWN_PREFIX) or not os.access(script, os.R_OK | os.X_OK):
            continue
        if script.is_file():
            with script.open("rb") as file:
                if _RUN_BY_PYTHON.match(file.read(1024)):
                    _write_script(into / script.name, _WRAPPER.format(python=python, script=str(script)))
    pip = f"{python} -m pip" if util.find_spec("pip") else "uv pip"
    for name in ("pip", "pip3"):
        _write_script(into / name, f'#!/bin/sh\nexec {pip} "$@"\n')


def _jupyter_settings(layer: Path) -> list[str]:
    """Return start-up lines that show Jupyter the files of this Python, which it seeks under `sys.prefix`."""
    data, config = Path(sys.prefix, "share/jupyter"), Path(sys.prefix, "etc/jupyter")
    lines = []
    for name, folder in (("JUPYTER_PATH", data), ("JUPYTER_CONFIG_PATH", config)):
        if folder.is_dir():
            below = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
            own = f"sys.prefix + '/{folder.relative_to(sys.prefix)}{os.pathsep}'"
            lines.append(f"import os, sys; os.environ.setdefault({name!r}, {own} + {below!r})")
    if (data / "lab").is_dir():
        lines.append(f"import os; os.environ.setdefault('JUPYTERLAB_DIR', {str(data / 'lab')!r})")
    kernel = data / "kernels/python3/kernel.json"
    spec = json.loads(kernel.read_text()) if kernel.is_file() else None
    if spec and os.path.isabs(spec["argv"][0]):  # as conda writes it
        spec["argv"][0] = "python"
        copy = layer / kernel.relative_to(sys.prefix)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(json.dumps(spec))
    return lines


def create(layer: Path) -> None:
    # A virtual environment can include its system's packages, but not those of another one.
    is_virtual = sys.prefix != sys.base_prefix
    folders = site.getsitepackages()
    virtual_folders = [each for each in folders if is_virtual and each.startswith(sys.prefix + os.sep)]
    venv.create(layer, system_site_packages=virtual_folders != folders, symlinks=True)
    (layer / UNDER_FILE).write_text(sys.prefix)
    lines = _jupyter_settings(layer)
    lines += (f"import site; site.addsitedir({each!r})" for each in virtual_folders if os.path.isdir(each))
    (_site_packages(layer) / START_UP_FILE).write_text("".join(f"{line}\n" for line in lines))
    _wrap_commands(layer / "inherited")


def add_stubs(layer: Path) -> None:
    """Describe the packages underneath as the layer's own, since uv looks nowhere else.

    Otherwise uv would download PyTorch again, and replace a build that was tuned for the image.
    """
    own = _site_packages(layer)
    seen = set()
    for package in metadata.distributions():  # in the order in which they are imported
        name = re.sub(r"[-_.]+", "_", package.metadata["Name"] or "").lower()
        description = package.read_text("METADATA") or package.read_text("PKG-INFO")
        is_inherited = name not in seen and Path(str(package.locate_file(""))) != own
        seen.add(name)
        if is_inherited and name and description and _VERSION.fullmatch(package.version or ""):
            stub = own / f"{name}-{package.version}.dist-info"
            stub.mkdir()
            (stub / "METADATA").write_text(description, encoding="utf-8")
            (stub / STUB_MARK).touch()
            files = "METADATA", "RECORD", STUB_MARK
            (stub / "RECORD").write_text("".join(f"{stub.name}/{file},,\n" for file in files))


def _import_from_workdir(folder: str) -> str:
    """Return a start-up line that puts a folder of the job's before all installed packages."""
    path = f"os.path.normpath(os.path.join(os.environ.get('MESH_WORKDIR', ''), {folder!r}))"
    return f"import os, sys; sys.path.insert({_FIRST_PACKAGES}, {path})"


def finish(layer: Path, requirements: Path) -> None:
    own = _site_packages(layer)
    for mark in own.glob(f"*.dist-info/{STUB_MARK}"):
        shutil.rmtree(mark.parent)
    lines = (own / START_UP_FILE).read_text().splitlines()
    if (layer / "share/jupyter/lab").is_dir():
        lines = [line for line in lines if "JUPYTERLAB_DIR" not in line]
    if requirements.name in ("pyproject.toml", "uv.lock"):
        # The project itself changes with each edit, so it is imported from the job's own files.
        for folder in (requirements.parent / "src", requirements.parent):
            lines.append(_import_from_workdir(str(folder)))
    (own / START_UP_FILE).write_text("".join(f"{line}\n" for line in lines))
    (layer / ".tools/site").mkdir(exist_ok=True)
    under = (layer / UNDER_FILE).read_text()
    (layer / ".tools/site/sitecustomize.py").write_text(_SITE_CUSTOMIZE.format(under=under, own=str(own)))


def redirect_editables(source: str) -> None:
    """Make a package that was installed with `-e` load from the job's files, and not from the build's."""
    in_workdir = "__import__('os').environ.get('MESH_WORKDIR', '') + '"
    for folder in (Path(each) for each in sys.path if each.endswith("-packages")):
        for path in (*folder.glob("*.pth"), *folder.glob("__editable__*.py"), *folder.glob("_editable_*.py")):
            text = path.read_text(errors="surrogateescape")
            if source not in text:
                continue
            if path.suffix == ".py":  # it maps each package to a quoted path
                text = text.replace(f"'{source}", in_workdir)
            else:
                line = re.compile(rf"(?m)^{re.escape(source)}(/.*)?$")
                text = line.sub(lambda found: _import_from_workdir(f".{found[1] or ''}"), text)
            path.write_text(text, errors="surrogateescape")
            shutil.rmtree(folder / "__pycache__", ignore_errors=True)


if __name__ == "__main__":
    if sys.argv[1] == "create":
        create(Path(sys.argv[2]))
    elif sys.argv[1] == "add-stubs":
        add_stubs(Path(sys.prefix))
    elif sys.argv[1] == "redirect-editables":
        redirect_editables(os.path.join(os.environ["MESH_ENV"], "src"))
    else:
        finish(Path(sys.prefix), Path(sys.argv[2]))
