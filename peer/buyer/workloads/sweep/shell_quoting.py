"""Where a command holds a shell script, and how the shell would read a given place in that script."""

import re
from collections.abc import Sequence
from itertools import islice
from posixpath import basename

from meshpeer.protocol.scripts import script_of

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
UNQUOTED, COMMENT = "", "#"
# A variable's value is never parsed again, so a wrong guess of the quoting cannot run it.
_REFERENCES = {COMMENT: "%s", UNQUOTED: '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'", "$'": "'\"${%s}\"$'"}
_TOKENS = re.compile(r"""\\.|\$[(']|<<<?|['"`()\n]|(?<![^\s;])#""", re.DOTALL)


def script_position(command: Sequence[str]) -> int | None:
    """Find the argument that a shell will run: the first one after its options, if those include -c."""
    if script_of(command) is not None:
        return len(command) - 1
    shell = next((at for at, word in enumerate(command) if basename(word) in SHELLS), len(command))
    inline = takes_value = False
    for at, word in islice(enumerate(command), shell + 1, None):
        if not (takes_value or word.startswith(("-", "+"))):
            return at if inline else None
        short = not takes_value and not word.startswith("--")
        inline = inline or (short and "c" in word)
        takes_value = short and word[-1] in "oO"
    return None


def quoting_after(script: str) -> str | None:
    """Return the quote that is open after that much of a script, or None where we cannot tell."""
    quotes = [UNQUOTED]  # one for each $( ) that is open
    for token in _TOKENS.finditer(script):
        text, quote = token[0], quotes[-1]
        if quote == COMMENT or (text == "#" and not quote):
            quotes[-1] = UNQUOTED if text == "\n" else COMMENT
            continue
        if text in ("`", "<<") and (not quote or quote + text == '"`'):
            return None
        if quote in ("'", "$'"):
            is_escaped = quote == "$'" and text == "\\'"
            quotes[-1] = UNQUOTED if text.endswith("'") and not is_escaped else quote
        elif text in ("'", "$'", '"') and quote in (UNQUOTED, text):
            quotes[-1] = UNQUOTED if quote else text
        elif text == "$(" or (text == "(" and not quote):
            quotes.append(UNQUOTED)
        elif text == ")" and not quote and len(quotes) > 1:
            quotes.pop()
    return quotes[-1]


def reference_after(script: str, variable: str) -> str | None:
    """Write a variable so that it is plain text after that much of a script. None where that cannot be."""
    quote = quoting_after(script)
    # In arithmetic, bash evaluates a variable's value, and runs any $( ) in it.
    in_arithmetic = script.rfind("((") > script.rfind("))") and quote in (UNQUOTED, '"')
    return None if quote is None or in_arithmetic else _REFERENCES[quote] % variable


def assigns(script: str, variable: str) -> bool:
    """Tell whether a script seems to set that variable itself."""
    name = re.escape(variable)
    # `train lr=$lr` is an argument, so an assignment from the same variable does not count.
    assignment = rf"""(?<![\w-]){name}=(?!"?\$\{{?{name}\b)"""
    return bool(re.search(rf"{assignment}|\b(for|read)\b[^;\n]*\s{name}\b", script))
