"""Asking git which files of a folder it tracks and which it ignores. Blocking."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError

# A repository's own configuration must not make git run a program.
_OPTIONS = ("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "",  # or a partial clone could fetch what it lacks
    "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",
    "GIT_FLUSH": "1",
    "GIT_OPTIONAL_LOCKS": "0",
}
# A batch of questions fits in a pipe, so writing it never waits for git's answers to be read.
BATCH_BYTES = 4 * limits.KIB


class GitUnavailable(Exception):
    """Git is missing, or refuses the repository. The message says which."""


class Git:
    """Git's view of one folder of a repository. Paths are relative to that folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._checker: subprocess.Popen[bytes] | None = None
        self.tracked = with_parents(_run(folder, "ls-files", "-z", "--cached").split(b"\0")[:-1])

    def ignored(self, paths: list[bytes]) -> set[bytes]:
        """Return the paths that git ignores. A tracked path is kept, whatever pattern matches it."""
        ignored: set[bytes] = set()
        batch: list[bytes] = []
        batch_bytes = 0
        for path in paths:
            if path in self.tracked:
                continue
            batch.append(path)
            batch_bytes += len(path) + len(b"./\0")
            if batch_bytes > BATCH_BYTES:
                ignored.update(self._check(batch))
                batch = []
                batch_bytes = 0
        if batch:
            ignored.update(self._check(batch))
        return ignored

    def close(self) -> None:
        """End the git process. A later question starts another."""
        if self._checker:
            with suppress(BrokenPipeError), self._checker:
                self._checker.kill()
            self._checker = None

    def _check(self, paths: list[bytes]) -> list[bytes]:
        if self._checker is None:
            # With the index, git would search all of it for each path.
            arguments = ("check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching")
            self._checker = subprocess.Popen(
                _command(self._folder, *arguments),
                env=_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        questions, answers = self._checker.stdin, self._checker.stdout
        assert questions is not None
        assert answers is not None
        with suppress(BrokenPipeError):  # the read below reports that git has stopped
            # Without "./", git would read a leading colon as an instruction.
            questions.write(b"".join(b"./" + path + b"\0" for path in paths))
            questions.flush()
        output = b""
        while output.count(b"\0") < 4 * len(paths):  # for each path: source, line, pattern and path
            data = os.read(answers.fileno(), limits.CHUNK_BYTES)
            if not data:
                raise FileError(f"Git stopped while it listed what it ignores in {str(self._folder)!r}.")
            output += data
        patterns = output.split(b"\0")[2::4]
        return [path for path, pattern in zip(paths, patterns, strict=True) if pattern[:1] not in (b"", b"!")]


def with_parents(paths: list[bytes]) -> set[bytes]:
    """The paths, and every folder that leads to one."""
    found: set[bytes] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition(b"/")[0]
    return found


def top_of(folder: Path) -> Path | None:
    """The top folder of the working tree that a folder is in. This needs no git."""
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)


def exclude_files(top: Path) -> list[Path]:
    """The user's global exclude file and the repository's own, found even if git is unavailable."""
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    global_file = config_home / "git/ignore"
    with suppress(GitUnavailable):
        global_file = top / os.fsdecode(_run(top, "config", "--path", "core.excludesFile").rstrip(b"\n"))
    git_folder = top / ".git"
    with suppress(OSError):  # in a submodule or a linked working tree, .git is a file that names the folder
        git_folder = top / os.fsdecode(git_folder.read_bytes().removeprefix(b"gitdir:").strip())
        git_folder /= os.fsdecode((git_folder / "commondir").read_bytes().strip())
    return [global_file, git_folder / "info/exclude"]


def _command(folder: Path, *arguments: str) -> list[str]:
    return ["git", "-C", str(folder), *_OPTIONS, *arguments]


def _environment() -> dict[str, str]:
    """The environment for git, without variables such as GIT_DIR.

    Those are set if a hook of some repository started meshpeer.
    """
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG_")
    }
    return inherited | _VARIABLES


def _run(folder: Path, *arguments: str) -> bytes:
    command = _command(folder, *arguments)
    try:
        done = subprocess.run(command, env=_environment(), stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise GitUnavailable(f"cannot run git: {error.strerror}") from None
    if done.returncode:
        first_line = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise GitUnavailable(f"git says: {first_line:.200}")
    return done.stdout
