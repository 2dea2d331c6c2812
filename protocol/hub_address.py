"""The parts of an hf:// URL."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from meshpeer.protocol.errors import InputError

PATTERNS_CHARS = 500  # for all of the choices together, since the host tries each on every listed file

# A revision with a slash must be escaped, apart from these two kinds, which the hub itself makes.
_ADDRESS = re.compile(
    r"(?:(?P<kind>datasets|spaces|models)/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/(?P<path>.*?))?/?"
)
_CHOICES = re.compile(r"\{([^{},]*,[^{}]*)\}")


class HubAddress(NamedTuple):
    kind: str
    repo: str
    revision: str
    path: str  # a file or a folder, or empty for the whole repository
    patterns: list[str]  # if there are any, `path` is a folder, and they choose among the files under it


def parse_hub_address(address: str) -> HubAddress:
    """Parse what follows `hf://`."""
    parts = _ADDRESS.fullmatch(address)
    if not parts:
        raise InputError("write it like hf://OWNER/MODEL or hf://datasets/OWNER/NAME@REVISION/PATH")
    path, patterns = _split_off_patterns(parts["path"] or "")
    revision = unquote(parts["revision"] or "main")
    return HubAddress(parts["kind"] or "models", parts["repo"], revision, path, patterns)


def _split_off_patterns(path: str) -> tuple[str, list[str]]:
    wildcard = re.search(rf"\*|{_CHOICES.pattern}", path)
    if not wildcard:
        return path, []
    folder = path[: wildcard.start()].rpartition("/")[0]
    waiting = [path.removeprefix(folder).lstrip("/")]
    patterns: list[str] = []
    while waiting:
        pattern = waiting.pop()
        if group := _CHOICES.search(pattern):
            before, after = pattern[: group.start()], pattern[group.end() :]
            waiting += [before + choice.strip() + after for choice in group[1].split(",")]
        else:
            patterns.append(pattern)
        if sum(len(each) + 1 for each in waiting + patterns) > PATTERNS_CHARS:
            raise InputError(f"its pattern is over {PATTERNS_CHARS} characters, with each choice written out")
    return folder, patterns
