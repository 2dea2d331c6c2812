"""Which files of a user's folder go to a host. Blocking."""

import os
import re
import stat
from pathlib import Path

from pathspec import GitIgnoreSpec

from meshpeer.peer.transfer.confine import Confined
from meshpeer.peer.transfer.walk import Children
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.manifest import note_on


def _any_of(globs: bytes) -> re.Pattern[bytes]:
    """One pattern, since each of a dataset's files is tried. A folder's name ends in a slash."""
    return re.compile(b"(%s)/?" % re.escape(globs).replace(rb"\*", b".*").replace(rb"\ ", b"|"), re.DOTALL)


IGNORE_FILES = (b".gitignore", b".meshignore")  # the later one wins
# A host can read all that it is sent. `!name` in .meshignore sends one of these all the same.
CREDENTIALS = _any_of(
    b".env .env.* *.env .envrc .netrc .pypirc .npmrc .git-credentials credentials credentials.json "
    b"kaggle.json keys.json .ssh/ .aws/ .kube/ .gnupg/ id_rsa id_ecdsa id_ed25519 *.pem *.key *.p12 *.pfx"
)
HARMLESS = b".env.example", b"example.env", b"credentials/"
_MAY_BE_KEY = re.compile(rb"([^/]+/)?(\.*[^/.]+|[^/]+\.(json|txt))")

Rules = list[tuple[bytes, GitIgnoreSpec, bool]]  # the folder, its rules, and whether they are .meshignore's


class UploadRules:
    """`home` is meshpeer's own folder, and `out` is where the job's outputs will go."""

    def __init__(self, root: Path, home: Path | None, out: Path | None) -> None:
        self.left_out: list[str] = []  # what the user should be told of
        self._home = home and home.stat()
        self._out = os.fsencode(out.relative_to(root)) if out and out.is_relative_to(root) else None
        self._rules: dict[bytes, Rules] = {}

    def select(self, root: Confined, folder: bytes, children: Children) -> Children:
        prefix = folder + b"/" if folder else b""
        rules = self._rules[folder.rpartition(b"/")[0]] if folder else []
        for name in IGNORE_FILES:
            if name in children and stat.S_ISREG(children[name].st_mode):
                rules = [*rules, (prefix, _read_rules(root, prefix + name), name == b".meshignore")]
        self._rules[folder] = rules
        return {
            name: info
            for name, info in children.items()
            if not (name == b".git" or prefix + name == self._out)
            and not self._ignored(root, prefix + name, info, rules)
        }

    def _ignored(self, root: Confined, path: bytes, info: os.stat_result, rules: Rules) -> bool:
        if self._home and os.path.samestat(info, self._home):
            self.left_out.append(note_on(path, "meshpeer's own keys and state"))
            return True
        tail = "/" if stat.S_ISDIR(info.st_mode) else ""
        for prefix, spec, named in reversed(rules):
            verdict = spec.check_file(os.fsdecode(path[len(prefix) :]) + tail).include
            if verdict or (verdict is False and named):
                return verdict
            if verdict is False:
                break
        name = path.rpartition(b"/")[2] + tail.encode()
        secret = bool(CREDENTIALS.fullmatch(name) and name not in HARMLESS)
        if secret := secret or _is_private_key(root, path, info):
            why = "looks like a credential; list it with a ! in .meshignore to send it"
            self.left_out.append(note_on(path, why))
        return secret


def _is_private_key(root: Confined, path: bytes, info: os.stat_result) -> bool:
    """Under any name. Only near the top, so that a dataset's many small files are not read for this."""
    if info.st_size > 8192 or not (_MAY_BE_KEY.fullmatch(path) and stat.S_ISREG(info.st_mode)):
        return False
    with root.read(path) as file:
        return b"PRIVATE KEY-----" in file.readall()


def _read_rules(root: Confined, path: bytes) -> GitIgnoreSpec:
    with root.read(path) as file:
        lines = file.readall().decode("utf-8-sig", "surrogateescape").splitlines()
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise FileError(f"Cannot use {os.fsdecode(path)}: {error}.") from None
