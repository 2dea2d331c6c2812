"""CSV as spreadsheets save it."""

import csv
import io
import re
from collections import Counter

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError

SEPARATORS = ",;\t|"
HEAD_ROWS = 50  # in which the header must be
_PLAIN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_WITH_COMMA = r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?"
_SPACED = r"[-+]?[1-9]\d{0,2}([ \u00a0\u202f'\u2019]\d{3})+([.,]\d+)?"
_GROUPED = {mark: rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+" for mark in ".,"}
_UNIT = r"|[-\u2013%]|\(.*\)|\[.*\]"

Rows = list[tuple[int, list[str]]]  # each with its line


def _rows(text: str, separator: str, most: int) -> Rows:
    """Those that are not empty, less their trailing empty cells."""
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=most > HEAD_ROWS
    )
    rows: Rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
            if len(rows) == most:
                break
    except csv.Error as error:
        if most > HEAD_ROWS:
            raise InputError(f"line {reader.line_num}: {error}. Check its quotes.") from None
    return rows


def _header(rows: Rows, used: set[str]) -> tuple[tuple[int, ...], int]:
    """How likely this reading is, and its header: the first row that names what the command uses."""
    if not rows:
        raise InputError("it is empty.")
    named = [len(used & {cell.casefold() for cell in cells}) for _, cells in rows]
    widths = [len(cells) for _, cells in rows]
    usual = max(Counter(widths).items(), key=lambda each: each[::-1])[0]
    at = max(range(len(rows)), key=lambda n: (named[n], widths[n] >= usual, -n))
    fits = all(width <= widths[at] for width in widths[at:])
    return (named[at], fits and widths[at] > 1 and at + 1 < len(rows), fits, widths[at]), at


def _ambiguous(line: int, name: str, cell: str, mark: str) -> InputError:
    return InputError(
        f"line {line}: {name} is {cell}, which may or may not be {cell.replace(mark, '')}. "
        "Save numbers with no thousands marks."
    )


def _numbers(name: str, column: list[tuple[int, str]], separator: str, *, decimal_commas: bool) -> list[str]:
    """A column of numbers comes out as programs read them. Any other stays as it is."""
    forms = [_PLAIN, _SPACED, _GROUPED["."], _GROUPED[","] + r"(\.\d+)?", *[_WITH_COMMA] * decimal_commas, ""]
    if not all(re.fullmatch("|".join(forms), cell) for _, cell in column):
        return [cell for _, cell in column]
    if not (decimal_commas or separator != "," or any(re.fullmatch(_PLAIN, cell) for _, cell in column)):
        return [cell for _, cell in column]  # lists, such as 128,256
    mark = "." if decimal_commas else ","
    for line, cell in column:
        if re.fullmatch(_GROUPED[mark] + ("" if decimal_commas else r"(\.\d+)?"), cell):
            raise _ambiguous(line, name, cell, mark)
    cells = (re.sub(r"[\s'\u2019]", "", cell) for _, cell in column)
    return [cell.replace(".", "").replace(",", ".") if "," in cell else cell for cell in cells]


def _has_decimal_commas(rows: Rows, separator: str) -> bool:
    """1,024 alone does not show it."""
    cells = (cell for _, row in rows for cell in row if "," in cell)
    return separator != "," and any(
        re.fullmatch(_WITH_COMMA, cell) and not re.fullmatch(_GROUPED[","], cell) for cell in cells
    )


def _check_rows(header: list[str], rows: Rows, used: set[str], separator: str) -> None:
    """What is not a trial would otherwise be run, and paid for."""
    needs_more = any(name.casefold() in used for name in header[1:])
    for line, cells in rows:
        if len(cells) > len(header):
            raise InputError(
                f"line {line} has {len(cells)} cells, and the header {len(header)}. "
                f"Quote a value that has {separator!r}."
            )
        if needs_more and len(cells) == 1:
            raise InputError(f"line {line} has one cell alone. Delete it if it is a note, or fill it in.")
    if len(rows) > 1 and len(header) > 1:
        if all(re.fullmatch(_UNIT, cell) for cell in rows[0][1]):
            raise InputError(f"line {rows[0][0]} looks like a row of units. Delete it.")
        if re.fullmatch(r"(?i)(grand )?totals?:?", rows[-1][1][0]):
            raise InputError(f"line {rows[-1][0]} looks like a row of totals. If it is a trial, move it up.")


def parse_csv(text: str, used: set[str]) -> list[dict[str, str]]:
    separators = SEPARATORS
    if stated := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own hint
        separators, text = stated[1], text[stated.end() - 1 :]
    readings = {separator: _header(_rows(text, separator, HEAD_ROWS), used) for separator in separators}
    separator = max(readings, key=lambda each: readings[each][0])
    (line, header), *rows = _rows(text, separator, limits.TRIALS + HEAD_ROWS + 1)[readings[separator][1] :]
    if twice := [name for name, count in Counter(map(str.casefold, header)).items() if name and count > 1]:
        raise InputError(f"line {line}: two columns are named {twice[0]!r:.40}.")
    _check_rows(header, rows := [row for row in rows if row[1] != header], used, separator)
    commas = _has_decimal_commas(rows, separator)
    columns = {
        name: _numbers(
            name,
            [(line, "".join(cells[at : at + 1])) for line, cells in rows],
            separator,
            decimal_commas=commas,
        )
        for at, name in enumerate(header)
        if name  # one with no name is an index, or a margin
    }
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
