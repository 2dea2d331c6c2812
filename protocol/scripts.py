"""Turns a command that was typed as text into the arguments that a host runs."""

import re
import shlex
from collections.abc import Sequence

from meshpeer.protocol.errors import InputError

# Only the host can tell whether the image has bash. The script is the next argument, so it needs no quoting.
_CHOOSE_SHELL = (
    'command -v bash >/dev/null && exec bash -eo pipefail -c "$1"; '
    '(set -o pipefail) 2>/dev/null && exec sh -eo pipefail -c "$1"; '
    'exec sh -ec "$1"'
)
_WRAPPER = ["sh", "-c", _CHOOSE_SHELL, "sh"]
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?\n#~]|^\w+=|^(source|\.|cd|exec|exit|eval|export|time|ulimit)\s")
_BLANKS_AFTER_CONTINUATION = re.compile(r"(?<=\s\\)[ \t]+$", re.MULTILINE)


def script_command(script: str) -> list[str]:
    return [*_WRAPPER, _BLANKS_AFTER_CONTINUATION.sub("", script)]


def parse_command(text: str) -> list[str]:
    """Split a plain line into arguments, so that its image needs no shell. Anything else is a script."""
    if _SHELL_SYNTAX.search(text.strip()):
        return script_command(text)
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"The command cannot be split into arguments: {str(error).lower()}.") from None


def script_of(command: Sequence[str]) -> str | None:
    """Return the script, if `parse_command` made this command from one."""
    return command[-1] if list(command[:-1]) == _WRAPPER else None


def format_command(command: Sequence[str]) -> str:
    """Write a command on one line, for people. A script's line breaks are shown as `\\n`."""
    if not command:
        return "(the image's own)"
    script = script_of(command)
    text = shlex.join(command) if script is None else script.strip()
    return text.replace("\n", "\\n")
