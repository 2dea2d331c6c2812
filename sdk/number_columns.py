"""Rewrites the numbers in a spreadsheet's cells into the form that programs read.

`128,64` may be a decimal or a list, and `1,024` may be a decimal or a thousand. A comma becomes a point only
if the column or the file shows that it is a decimal mark. A cell that is still ambiguous is refused.
"""

import re
from collections.abc import Iterable

from meshpeer.protocol.errors import InputError

_WITH_POINT = r"[-+]?\d*\.\d+([eE][-+]?\d+)?"
_WITH_COMMA = r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{0,2}((,\d{3})+(\.\d+)?|( \d{3})+([.,]\d+)?)"  # 1,024 or 256 128
_GROUPED_UNLIKE_A_LIST = rf"(?={_GROUPED}$)(\d[ ,]|.*[ ,]0|.*\.).*"  # 1,500 or 10 000
_GROUPED_BY_POINTS = r"[-+]?[1-9]\d{0,2}(\.\d{3})+"
_GROUPED_BY_LOCALE = re.compile(r"[-+]?[1-9]\d{0,2}([\u00a0\u202f'\u2019]\d{3})+([.,]\d+)?")
_ONLY_A_DECIMAL = rf"(?!{_GROUPED}$)[-+]?\d+,(0\d+|\d+[eE][-+]?\d+)"  # 0,001 or 1,5e-3
_ONLY_A_LIST = rf"(?!{_GROUPED}$)\d+(,\d+){{2,}}"


def _any_match(pattern: str, cells: Iterable[str]) -> bool:
    return any(map(re.compile(pattern).fullmatch, cells))


def decimal_mark(cells: set[str], separator: str) -> str | None:
    """Return the decimal mark that a file's cells show, or None if they leave it open."""
    if _any_match(rf"(?!{_GROUPED_BY_POINTS}$){_WITH_POINT}", cells):
        return None if _any_match(_ONLY_A_DECIMAL, cells) else "."
    if _any_match(_ONLY_A_DECIMAL, cells):
        return ","
    if _any_match(r"[-+]?0,\d+", cells):
        # A spreadsheet separates cells with semicolons when its decimal mark is a comma.
        return "," if separator == ";" else None
    return "." if separator == "," else None


def _has_decimal_commas(cells: set[str], mark: str | None, *, lists: bool) -> bool:
    if not lists:
        return _any_match(rf"(?!{_GROUPED}$){_WITH_COMMA}", cells)
    below_ten = mark == "," and _any_match(rf"(?!{_GROUPED}$)[-+]?\d,\d+", cells)
    return _any_match(_ONLY_A_DECIMAL, cells) or (below_ten and not _any_match(_ONLY_A_LIST, cells))


def read_column(name: str, column: dict[int, str], mark: str | None, *, lists: bool) -> list[str]:
    """Return a column's values, given its cell on each line and the file's decimal mark."""
    cells = set(column.values())
    commas = _has_decimal_commas(cells, mark, lists=lists)
    has_plain_numbers = _any_match(rf"[-+]?\d+|{_WITH_POINT}", cells)
    ambiguous_forms = [_GROUPED if has_plain_numbers else _GROUPED_UNLIKE_A_LIST]
    if (mark != "." or _any_match(_WITH_POINT, cells)) and not _any_match(_ONLY_A_LIST, cells):
        ambiguous_forms.append(_WITH_COMMA)
    if commas or mark == ",":
        ambiguous_forms.append(_GROUPED_BY_POINTS)
    is_ambiguous = re.compile("|".join(ambiguous_forms)).fullmatch
    is_decimal = re.compile(_WITH_COMMA).fullmatch
    values = []
    for line, typed in column.items():
        cell = re.sub(r"[\s'\u2019]", "", typed) if _GROUPED_BY_LOCALE.fullmatch(typed) else typed
        if is_decimal(cell) and (commas or cell != typed):
            cell = cell.replace(".", "").replace(",", ".")
        elif is_ambiguous(typed):
            raise InputError(
                f"line {line}: {name:.40} is {typed:.40}, which can be read in two ways. For one number, "
                "write it as in 1234.5. To pass the text as it is, use a YAML grid."
            )
        values.append(cell)
    return values
