"""Finding the uploaded files that a requirements file, a project or a setup script refers to."""

import json
import posixpath
import re
import tomllib
from collections.abc import Iterator
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from meshpeer.peer.interfaces.files import Files
from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.manifest import Entry, Manifest

READ_BYTES = 16 * limits.MIB
PROJECT_FILES = "pyproject.toml", "uv.toml", ".python-version"
# Each of these programs reads the folder that it runs in, if that folder has the file.
BUILD_TOOLS = {
    "setup.py": "setup.py",
    "make": "Makefile",
    "cmake": "CMakeLists.txt",
    "cargo": "Cargo.toml",
    "npm": "package.json",
    "poetry": "pyproject.toml",
    "uv": "uv.lock",
}
MOST_FOLDERS = 16  # that one script changes into
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-[rc]|--requirements?|--constraints?)[\s=]*(.+)")
_LOCAL_OPTION = re.compile(r"""(?:-[ef]|--editable|--find-links)[\s=]*["']?(?:file:)?([^;\["']+)""")
_LOCAL_PACKAGE = re.compile(
    r"""(?:[\w.\[\], -]+@\s*)?["']?(?:file:)?(\.[^;\["']*|[^\s;\[]*(?:/|\.whl|\.tar\.gz|\.zip)[^;\["']*)"""
)
_SOURCE_BUILTIN = re.compile(r"(?:^|[;&|({]|\b(?:then|else|do))[ \t]{0,80}\.[ \t]", re.MULTILINE)
_SHELL_WORD = re.compile(r"""(\b(?:cd|pushd)\s+|-C\s*)?["']?([^\s"'`;|&<>()=\[\],]+)""")
_QUOTED = re.compile(r"""(\b(?:cd|pushd)\s+|-C\s*)?(?:"([^"\n]{1,1024})"|'([^'\n]{1,1024})')""")


def join(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def _local_sources(table: object) -> Iterator[str]:
    """Yield the paths that a pyproject.toml's sources and workspace, or a uv.lock, take packages from."""
    if isinstance(table, dict):
        for key, value in table.items():
            if key in ("path", "directory", "editable", "virtual") and isinstance(value, str):
                yield value
            elif key == "workspace" and isinstance(value, dict) and isinstance(value.get("members"), list):
                for pattern in map(str, value["members"]):
                    yield posixpath.dirname(pattern.partition("*")[0]) if "*" in pattern else pattern
            else:
                yield from _local_sources(value)
    elif isinstance(table, list):
        for value in table:
            yield from _local_sources(value)


def _package_name(requirement: object) -> str:
    found = re.match(r"[\w.-]*", str(requirement))
    return re.sub(r"[-_.]+", "-", found[0] if found else "").lower()


def _require_current_lock(path: str, project: object, lock: dict[str, Any]) -> None:
    """The host installs the lock as it is, so a dependency that it lacks would be missing from the job."""
    wanted = project.get("dependencies") if isinstance(project, dict) else None
    packages = lock.get("package")
    if isinstance(wanted, list) and isinstance(packages, list):
        locked = {_package_name(each.get("name")) for each in packages if isinstance(each, dict)}
        # One with a marker may apply to none of the Pythons that the project allows.
        lacking = {_package_name(each) for each in wanted if ";" not in str(each)} - locked
        if lacking:
            raise InputError(f"{path} is out of date, since it lacks {min(lacking):.80}. Run `uv lock`.")


class BuildInputs:
    """Collects the paths that a build needs, and the text of the files among them that it has read."""

    def __init__(self, files: Files, root: Path, store: Path, uploaded: Manifest) -> None:
        self.entries = {entry.path.decode(errors="surrogateescape"): entry for entry in uploaded.entries}
        self.paths: set[str] = set()
        self.texts: dict[str, str] = {}
        self._top_level = [path for path in self.entries if "/" not in path]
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
        self.texts[path] = data.decode(json.detect_encoding(data), errors="replace")  # as pip does
        return self.texts[path]

    async def add_requirements(self, path: str) -> None:
        """Add a requirements.txt, the files that it includes, and its local packages."""
        waiting = [path]
        while waiting:
            path = waiting.pop()
            for line in (await self.read(path)).splitlines():
                line = _COMMENT.sub("", line).strip()
                if included := _INCLUDE.fullmatch(line):
                    waiting.append(join(posixpath.dirname(path), included[1].strip("\"'")))
                elif local := _LOCAL_OPTION.match(line) or _LOCAL_PACKAGE.match(line[: limits.PATH_BYTES]):
                    self.add(join("", local[1].strip()))
                    self.add(join(posixpath.dirname(path), local[1].strip()))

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
            await self.read(join(folder, name))
        settings = await self._read_toml(join(folder, "pyproject.toml"))
        if path.endswith("uv.lock"):
            lock = await self._read_toml(path)
            _require_current_lock(path, settings.get("project"), lock)
            sources: object = lock
        else:
            sources = settings.get("tool")
            project = settings.get("project")
            if not isinstance(project, dict) or "dependencies" in str(project.get("dynamic")):
                self.add(folder)  # only building the project can tell what it needs
        for source in set(_local_sources(sources)) - {"."}:
            self.add(join(folder, source))

    async def add_script(self, script: str) -> None:
        """Add what a script names, and what the scripts and requirements among that name in turn."""
        waiting = [script]
        while waiting:
            text = _SOURCE_BUILTIN.sub(" ", _COMMENT.sub("", waiting.pop()))  # that dot is not a folder
            quoted = [(cd, double or single) for cd, double, single in _QUOTED.findall(text)]
            folders = [""]  # in which the script may be by now
            for changes_folder, word in (*quoted, *_SHELL_WORD.findall(text)):
                for folder in list(folders):
                    if word in BUILD_TOOLS and join(folder, BUILD_TOOLS[word]) in self.entries:
                        self.add(folder or ".")
                    # `pip install datasets` does not mean a folder of that name.
                    may_be_folder = bool(changes_folder) or "/" in word or word == "."
                    for path in self._matching(folder, word):
                        waiting += await self._add_named(path, may_be_folder=may_be_folder)
                        if changes_folder and path in self.entries and len(folders) < MOST_FOLDERS:
                            folders = list(dict.fromkeys([*folders, path]))

    async def _add_named(self, path: str, *, may_be_folder: bool) -> list[str]:
        """Add a path that a script names. Returns the text of a further script, if it is one."""
        entry = self.entries.get(path)
        if entry is None or entry.kind == "folder":
            if may_be_folder:
                self.add(path)
        elif path.endswith((".txt", ".in")):
            await self.add_requirements(path)
        elif path.endswith((".sh", ".bash")):
            return [await self.read(path)]
        elif path.endswith(".py"):
            await self._add_python(path)
        else:
            await self.read(path)  # for the variables that it names
        return []

    async def _add_python(self, path: str) -> None:
        """Add a Python script, the modules beside it that it imports, and the paths in its strings."""
        waiting = [path]
        while waiting:
            path = waiting.pop()
            text, folder = await self.read(path), posixpath.dirname(path)
            for _, double, single in _QUOTED.findall(text):
                word = re.sub(r"\{.*", "*", double or single)
                if word.strip("./*"):
                    for named in {*self._matching("", word), *self._matching(folder, word)}:
                        self.add(named)
            for module in re.findall(r"(?m)^[ \t]*(?:from|import)[ \t]+(\w+)", text):
                waiting.append(join(folder, f"{module}.py"))
                if join(folder, f"{module}/__init__.py") in self.entries:
                    self.add(join(folder, module))

    def _matching(self, folder: str, word: str) -> list[str]:
        """The paths that a word of a script may mean. One with a wildcard means its folder."""
        plain = re.sub(r"^\$\{?PWD\}?", ".", word)
        if "*" not in plain:
            return [join(folder, plain)]
        above = join(folder, posixpath.dirname(plain.partition("*")[0]))
        if above != "." or plain.startswith("./"):
            return [above]
        return [path for path in self._top_level if fnmatchcase(path, plain)]
