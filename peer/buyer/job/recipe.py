"""Working out which of a job's files and variables its environment is built from.

A build gets only these, and a host builds again only when one of them changes. So editing train.py costs
no build, and a build can never depend on something whose change would go unnoticed.
"""

import posixpath
import re
import shlex
import tomllib
from collections.abc import Iterator
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.interfaces.files import Files
from meshpeer.protocol import limits
from meshpeer.protocol.environments import Recipe
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.manifest import Entry, Manifest

READ_BYTES = 16 * limits.MIB
PROJECT_FILES = "pyproject.toml", "uv.toml", ".python-version"
# Installers and compilers read these, though no script names them.
_BUILD_VARIABLE = re.compile(
    r"(PIP|UV|CONDA|MAMBA|CMAKE|CARGO|DS_BUILD|FLASH_ATTENTION)_.*|.*_(PROXY|proxy)|.*FLAGS"
    r"|PATH|CC|CXX|MAX_JOBS|CUDA_HOME|TORCH_CUDA_ARCH_LIST|SSL_CERT_FILE|HF_ENDPOINT"
)
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-[rc]|--requirements?|--constraints?)[\s=]*(.+)")
_LOCAL_OPTION = re.compile(r"(?:-[ef]|--editable|--find-links)[\s=]*(?:file:)?([^\s;\[]+)")
_LOCAL_PACKAGE = re.compile(
    r"(?:[\w.\[\], -]+@\s*)?(?:file:)?(\.[^\s;\[]*|[^\s;\[]*(?:/|\.whl|\.tar\.gz|\.zip)[^\s;\[]*)"
)
_SOURCE_BUILTIN = re.compile(r"(?:^|[;&|({]|\b(?:then|else|do))[ \t]{0,80}\.[ \t]", re.MULTILINE)
_SHELL_WORD = re.compile(r"""(\b(?:cd|pushd)\s+|-C\s*)?["']?([^\s"'`;|&<>()=\[\],]+)""")


def _join(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def _local_sources(table: object) -> Iterator[str]:
    """Yield the paths that a pyproject.toml's sources, or a uv.lock, take packages from."""
    if isinstance(table, dict):
        for key, value in table.items():
            if key in ("path", "directory", "editable", "virtual") and isinstance(value, str):
                yield value
            else:
                yield from _local_sources(value)
    elif isinstance(table, list):
        for value in table:
            yield from _local_sources(value)


class _Inputs:
    """Collects the paths that a build needs, and the text of the files among them that it has read."""

    def __init__(self, files: Files, root: Path, store: Path, uploaded: Manifest) -> None:
        self.entries = {entry.path.decode(errors="surrogateescape"): entry for entry in uploaded.entries}
        self.paths: set[str] = set()
        self.texts: dict[str, str] = {}
        self._files = files
        self._root = root
        self._store = store

    def add(self, path: str) -> Entry | None:
        """Add the path if it was uploaded. Returns its entry, or that of a link's target."""
        entry = self.entries.get(path)
        if entry or path == ".":
            self.paths.add(path)
        if len(self.paths) > limits.BUILD_PATHS:
            raise InputError(f"The environment names over {limits.BUILD_PATHS:,} files. Name their folder.")
        if entry and entry.kind == "link":
            return self.add(entry.target.decode(errors="surrogateescape"))
        return entry

    async def read(self, path: str) -> str:
        """Add a file, and return its text. That is empty if it was read before, or is missing or large."""
        entry = self.add(path)
        if path in self.texts or not (entry and entry.kind == "file" and 0 < entry.size <= READ_BYTES):
            return ""
        data = b""
        with closing(self._files.source(self._root, self._store, [entry])) as source:
            while piece := await source.read():
                data += piece
        self.texts[path] = data.decode("utf-8-sig", errors="replace")
        return self.texts[path]

    async def add_requirements(self, path: str) -> None:
        """Add a requirements.txt, the files that it includes, and its local packages."""
        waiting = [path]
        while waiting:
            path = waiting.pop()
            for line in (await self.read(path)).splitlines():
                line = _COMMENT.sub("", line).strip()
                if included := _INCLUDE.fullmatch(line):
                    waiting.append(_join(posixpath.dirname(path), included[1].strip("\"'")))
                elif local := _LOCAL_OPTION.match(line) or _LOCAL_PACKAGE.match(line[: limits.PATH_BYTES]):
                    self.add(_join("", local[1]))
                    self.add(_join(posixpath.dirname(path), local[1]))

    async def _read_toml(self, path: str) -> dict[str, Any]:
        await self.read(path)
        try:
            return tomllib.loads(self.texts.get(path, ""))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}.") from None

    async def add_project(self, path: str) -> None:
        """Add a pyproject.toml or a uv.lock, with its settings and its local packages."""
        folder = posixpath.dirname(path) or "."
        for name in PROJECT_FILES:
            await self.read(_join(folder, name))
        settings = await self._read_toml(_join(folder, "pyproject.toml"))
        if path.endswith("uv.lock"):
            sources: object = await self._read_toml(path)
        else:
            sources = settings.get("tool")
            project = settings.get("project")
            if not isinstance(project, dict) or "dependencies" in str(project.get("dynamic")):
                self.add(folder)  # only building the project can tell what it needs
        for source in set(_local_sources(sources)) - {"."}:
            self.add(_join(folder, source))

    async def add_script(self, script: str) -> None:
        """Add what a script names, and what the scripts and requirements among that name in turn."""
        waiting = [script]
        while waiting:
            text = _SOURCE_BUILTIN.sub(" ", _COMMENT.sub("", waiting.pop()))  # that dot is not a folder
            for changes_folder, word in _SHELL_WORD.findall(text):
                for path in self._matching(word):
                    entry = self.entries.get(path)
                    if entry is None or entry.kind == "folder":
                        # `pip install datasets` does not mean a folder of that name.
                        if changes_folder or "/" in word or word == ".":
                            self.add(path)
                    elif path.endswith((".txt", ".in")):
                        await self.add_requirements(path)
                    elif path.endswith((".sh", ".bash")):
                        waiting.append(await self.read(path))
                    else:
                        await self.read(path)  # for the variables that it names

    def _matching(self, word: str) -> list[str]:
        """The paths that a word of a script may mean. One with a wildcard means its folder."""
        plain = re.sub(r"^\$\{?PWD\}?", ".", word)
        if "*" not in plain:
            return [_join("", plain)]
        folder = posixpath.dirname(plain.partition("*")[0])
        if folder:
            return [_join("", folder)]
        return [path for path in self.entries if "/" not in path and fnmatchcase(path, plain)]


def _require_uploaded(inputs: _Inputs, path: str) -> None:
    if path not in inputs.entries or inputs.entries[path].kind == "folder":
        raise InputError(
            f"The upload has no file {path!r}. It must be in --dir, and not be ignored: "
            f"to upload it all the same, add the line `!{path}` to .meshignore."
        )


def _as_script(setup: str, inputs: _Inputs) -> str:
    """Turn the bare name of an uploaded file into a script that runs it."""
    path = _join("", setup.strip())
    entry = inputs.entries.get(path)
    if entry is None or entry.kind == "folder":
        return setup
    quoted = shlex.quote(f"./{path}")
    if path.endswith(".py"):
        return f"python3 {quoted}"
    return quoted if entry.executable else f". {quoted}"


async def make_recipe(
    files: Files, store: Path, spec: JobSpec, uploaded: Manifest | None, owner: str | None
) -> Recipe | None:
    """Return None for a job with no environment. `store` has the agent's copies of small files."""
    if not spec.has_environment:
        return None
    inputs = _Inputs(files, Path(spec.dir or store), store, uploaded or Manifest())
    if spec.requirements:
        _require_uploaded(inputs, spec.requirements)
        folder, name = posixpath.split(spec.requirements)
        if name in ("pyproject.toml", "uv.lock"):
            _require_uploaded(inputs, _join(folder, "pyproject.toml"))
            await inputs.add_project(spec.requirements)
        else:
            await inputs.add_requirements(spec.requirements)
    setup = _as_script(spec.setup, inputs) if spec.setup else None
    if setup:
        await inputs.add_script(setup)
    words = set(re.findall(r"\w+", " ".join([setup or "", *inputs.texts.values()])))
    return Recipe(
        requirements=spec.requirements,
        setup=setup,
        paths=tuple(sorted(path.encode(errors="surrogateescape") for path in inputs.paths)),
        variables=tuple(
            sorted(name for name in spec.env if name in words or _BUILD_VARIABLE.fullmatch(name))
        ),
        secrets=tuple(sorted({*spec.secret_names, *spec.secrets})),
        owner=owner,
    )
