"""Reading files with the syntax of .gitignore, and matching paths against them without git. Blocking."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from meshpeer.peer.transfer.git import exclude_files

# Stands for any file in a folder, since only a pattern as wide as `*` matches it.
ANY_NAME = b"\x01"


class IgnoreFile:
    """One file's patterns. The paths that it is asked about are relative to the uploaded folder.

    `prefix` is the file's folder within the upload. For a file above the upload, `above` leads from the
    file's folder down to the upload. Both are empty or end in a slash.
    """

    def __init__(self, lines: Iterable[str], *, prefix: bytes = b"", above: bytes = b"") -> None:
        self._spec = GitIgnoreSpec.from_lines(filter(_is_valid, lines))
        self._prefix = prefix
        self._above = above

    def verdict(self, path: bytes) -> bool | None:
        """True to ignore the path, False if a `!` keeps it, or None. A folder's path ends in a slash."""
        return self._spec.check_file(self._relative(path)).include

    def keeps_by_name(self, path: bytes) -> bool:
        """Whether a `!` names the path itself, and not a folder that it is in or a kind such as `*.json`."""
        relative = self._relative(path)
        parent = relative.rstrip("/").rpartition("/")[0]
        return any(
            pattern.include is False
            and "*" not in str(pattern.pattern).rstrip("/ ").rpartition("/")[2]
            and pattern.match_file(relative)
            and not (parent and pattern.match_file(parent + "/"))
            for pattern in self._spec.patterns
        )

    def _relative(self, path: bytes) -> str:
        return os.fsdecode(self._above + path[len(self._prefix) :])


def verdict_of(files: Sequence[IgnoreFile], path: bytes) -> bool | None:
    """The verdict of the last file that has one."""
    for file in reversed(files):
        verdict = file.verdict(path)
        if verdict is not None:
            return verdict
    return None


def lines_of(data: bytes) -> list[str]:
    return os.fsdecode(data.removeprefix(b"\xef\xbb\xbf")).replace("\r\n", "\n").split("\n")


def inherited_ignore_files(top: Path, folder: Path, prefix: bytes) -> list[IgnoreFile]:
    """Read the ignore files that a folder inherits from its repository, the weakest first.

    Lines that ignore the whole folder are dropped. `prefix` is the folder's path within the upload.
    """
    sources = [(top, path) for path in exclude_files(top)]
    parents = [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]
    sources += [(parent, parent / ".gitignore") for parent in parents]
    files = []
    for base, path in sources:
        above = b"" if base == folder else os.fsencode(folder.relative_to(base)) + b"/"
        with suppress(FileNotFoundError, NotADirectoryError):
            lines = without_catch_alls(lines_of(path.read_bytes()), above)
            files.append(IgnoreFile(lines, prefix=prefix, above=above))
    return files


def without_catch_alls(lines: list[str], above: bytes = b"") -> list[str]:
    """Drop the lines that match every file of the uploaded folder."""
    return [line for line in lines if IgnoreFile([line], above=above).verdict(ANY_NAME) is None]


def _is_valid(line: str) -> bool:
    """Whether a line is a valid pattern. In git, an invalid one matches nothing."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
