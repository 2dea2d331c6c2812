"""CSV as spreadsheets save it."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError
from meshpeer.sdk.documents import check_trials
from meshpeer.sdk.number_columns import decimal_mark, read_column

SEPARATORS = ",;\t|"
HEAD_ROWS = 50  # in which the header must be
_UNIT = r"|[-\u2013%]|\(.*\)|\[.*\]"

Row = tuple[int, list[str]]  # its line, and its cells


def _rows(text: str, separator: str, *, strict: bool = True) -> Iterator[Row]:
    """Yield the rows that are not empty, less their trailing empty cells."""
    lines = (found[0] for found in re.finditer(r".*\n?", text))  # StringIO would take 4 bytes a character
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        if strict:
            raise InputError(f"line {reader.line_num}: {error}. Check its quotes.") from None


def _header(text: str, separator: str, used: set[str]) -> tuple[tuple[int, ...], int]:
    """Rate this separator, and find its header: the first row that names what the command uses."""
    rows = [cells for _, cells in islice(_rows(text, separator, strict=False), HEAD_ROWS)]
    if not rows:
        raise InputError("it is empty.")
    named = [len(used & {cell.casefold() for cell in cells}) for cells in rows]
    widths = [len(cells) for cells in rows]
    usual = max(Counter(widths).items(), key=lambda each: each[::-1])[0]
    at = max(range(len(rows)), key=lambda n: (named[n], widths[n] >= usual, -n))
    fits = all(width <= widths[at] for width in widths[at:])
    return (named[at], fits and widths[at] > 1 and at + 1 < len(rows), fits, widths[at]), at


def _check_rows(header: list[str], rows: list[Row], used: set[str], separator: str) -> None:
    """Refuse a row that is not a trial. It would otherwise be run, and paid for."""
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


def parse_csv(text: str, used: set[str], *, lists: bool = False) -> list[dict[str, str]]:
    """Read a table's records. `used` are the columns to expect. With `lists`, `128,64` may be two numbers."""
    separators = SEPARATORS
    if stated := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own hint
        separators, text = stated[1], text[stated.end() - 1 :]
    readings = {separator: _header(text, separator, used) for separator in separators}
    separator = max(readings, key=lambda each: readings[each][0])
    at = readings[separator][1]
    line, header = next(islice(_rows(text, separator), at, None))
    if twice := [name for name, count in Counter(map(str.casefold, header)).items() if name and count > 1]:
        raise InputError(f"line {line}: two columns are named {twice[0]!r:.40}.")

    def body() -> Iterator[Row]:
        return (row for row in islice(_rows(text, separator), at, None) if row[1] != header)

    check_trials(sum(1 for _ in islice(body(), limits.TRIALS + 1)))  # before any row is kept
    rows = list(body())
    _check_rows(header, rows, used, separator)
    mark = decimal_mark({cell for _, cells in rows for cell in cells}, separator)
    columns = {}
    for place, name in enumerate(header):
        if name:  # one with no name is an index, or a margin
            column = {line: cells[place] if place < len(cells) else "" for line, cells in rows}
            columns[name] = read_column(name, column, mark, lists=lists)
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
