"""Filling a sweep's command with one trial's parameters. A value is never split, nor read by a shell."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from posixpath import basename

from meshpeer.protocol.errors import InputError
from meshpeer.protocol.text import did_you_mean, text_of

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
_BRACES = re.compile(r"\{\{([^{}]+)\}\}|(?<!\$)\{([^{}]+)\}")
_INERT = re.compile(r"[\w.,:/+@%-]+", re.ASCII)
# A variable's value is never parsed again, so a wrong guess of the quoting cannot run it.
_REFERENCES = {"#": "%s", "": '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'"}
_TOKENS = re.compile(r"""\\.|\$\(|<<|['"`()\n]|(?<![^\s;])#""", re.DOTALL)


def _script_of(command: Sequence[str]) -> int | None:
    """Which argument a shell will run, if any: the first that is no option, where -c was among those."""
    shell = next((at for at, word in enumerate(command) if basename(word) in SHELLS), len(command))
    inline = takes_value = False
    for at, word in islice(enumerate(command), shell + 1, None):
        if not (takes_value or word.startswith(("-", "+"))):
            return at if inline else None
        short = not takes_value and not word.startswith("--")
        inline, takes_value = inline or (short and "c" in word), short and word[-1] in "oO"
    return None


def _reference(script: str, name: str) -> str | None:
    """How to write a variable after that much of a script. None where we cannot tell."""
    quotes = [""]  # one for each $( ) that is open
    for token in _TOKENS.finditer(script):
        text, quote = token[0], quotes[-1]
        if quote == "#" or (text == "#" and not quote):
            quotes[-1] = "" if text == "\n" else "#"
            continue
        if text in ("`", "<<") and (not quote or quote + text == '"`'):
            return None
        if quote == "'":
            quotes[-1] = "" if text.endswith("'") else quote
        elif text in ("'", '"') and quote in ("", text):
            quotes[-1] = "" if quote else text
        elif text == "$(" or (text == "(" and not quote):
            quotes.append("")
        elif text == ")" and not quote and len(quotes) > 1:
            quotes.pop()
    return _REFERENCES[quotes[-1]] % name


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
        flags = [at for at, word in enumerate(command) if re.fullmatch(r"-[a-zA-Z]*[ce][a-zA-Z]*", word)]
        self._script = _script_of(command)
        for at, word in enumerate(command):
            code = at == self._script or at - 1 in flags  # which has braces of its own
            for found in _BRACES.finditer(word):
                name = found[2] or ""
                meant = self._columns.get(re.split("[:!]", name)[0].strip().casefold())
                if meant and not self._column(found) and not code:
                    raise InputError(
                        f"Write {{{meant}}}, not {found[0]:.60}: a value is used as the grid has it."
                    )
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
                if reference := _reference(text[: found.start()], name):
                    return reference
                raise InputError(
                    f"The value {env[name]!r:.40} cannot safely go into a script after << or a backquote. "
                    f'Pass it with --env NAME={found[0]}, and write "$NAME" there.'
                )

            return _BRACES.sub(value, text) if "{" in text else text

        command = [filled(word, shell=at == self._script) for at, word in enumerate(self._command)]
        return command, env | {name: filled(text) for name, text in self._env.items()}
