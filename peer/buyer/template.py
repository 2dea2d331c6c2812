"""Filling a sweep's command with one trial's parameters. A value is never split, nor read by a shell."""

import json
import re
from collections.abc import Mapping, Sequence
from posixpath import basename

from meshpeer.protocol.errors import InputError
from meshpeer.protocol.text import did_you_mean

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
_BRACES = re.compile(r"\{\{([^{}]+)\}\}|(?<!\$)\{([^{}]+)\}")
_INERT = re.compile(r"[\w.,:/+@%-]+", re.ASCII)
# A variable's value is never parsed again, so a wrong guess of the quoting cannot run it.
_REFERENCES = {"": '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'"}


def text_of(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _open_quote(script: str) -> str:
    """The quote that is open at the end of it."""
    quote, escaped = "", False
    for char in script:
        if escaped or (char == "\\" and quote != "'"):
            escaped = not escaped
        elif char in "'\"" and quote in ("", char):
            quote = "" if quote else char
    return quote


class Template:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], columns: Sequence[str]) -> None:
        self._command, self._columns = (
            command,
            {name.casefold(): name for name in columns} | {n: n for n in columns},
        )
        self._numbers = {name: number for number, name in enumerate(columns, 1)}
        self._env = {
            name: text for name, text in env.items() if any(map(self._column, _BRACES.finditer(text)))
        }
        shell = next((at for at, word in enumerate(command) if basename(word) in SHELLS), len(command))
        flags = [at for at, word in enumerate(command) if re.fullmatch(r"-[a-zA-Z]*[ce][a-zA-Z]*", word)]
        flag = next((at for at in flags if at > shell and "c" in command[at]), len(command))
        self._script = next(
            (at for at in range(flag + 1, len(command)) if not command[at].startswith(("-", "+"))), None
        )
        for at, word in enumerate(command):
            code = at == self._script or at - 1 in flags  # which has braces of its own
            for found in _BRACES.finditer(word):
                name = found[2] or ""
                if name.isidentifier() and not self._column(found) and not code:
                    advice = did_you_mean(name, columns) or f" They are {', '.join(columns):.200}."
                    raise InputError(
                        f"No parameter is named {name!r}.{advice} For plain braces, write {{{{{name}}}}}."
                    )

    def _column(self, found: re.Match[str]) -> str | None:
        name = found[2] or ""
        return self._columns.get(name) or self._columns.get(name.casefold())

    def fill(self, params: Mapping[str, object]) -> tuple[list[str], dict[str, str]]:
        """The command, and the variables that it needs."""
        env: dict[str, str] = {}

        def filled(text: str, *, shell: bool = False) -> str:
            def value(found: re.Match[str]) -> str:
                if (column := self._column(found)) is None:
                    doubled = found[1] and (
                        found[1] in self._columns or (found[1].isidentifier() and not shell)
                    )
                    return found[0][1:-1] if doubled else found[0]
                if not shell or _INERT.fullmatch(text_of(params[column])):
                    return text_of(params[column])
                env[name := f"MESH_PARAM_{self._numbers[column]}"] = text_of(params[column])
                return _REFERENCES[_open_quote(text[: found.start()])] % name

            return _BRACES.sub(value, text) if "{" in text else text

        command = [filled(word, shell=at == self._script) for at, word in enumerate(self._command)]
        return command, env | {name: filled(text) for name, text in self._env.items()}
