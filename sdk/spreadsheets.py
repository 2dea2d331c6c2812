"""Parses CSV files in the forms in which spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError
from meshpeer.sdk.documents import check_trials
from meshpeer.sdk.number_columns import decimal_mark, read_column

SEPARATORS = ",;\t|"
HEAD_ROWS = 50  # The header must be among this many first rows.
_UNIT = r"|[-\u2013%]|\(.*\)|\[.*\]"

Row = tuple[int, list[str]]  # its line, and its cells


def _rows(text: str, separator: str, *, strict: bool = True) -> Iterator[Row]:
    """Yield the rows that are not empty, without their trailing empty cells."""
    # StringIO would copy the text, at 4 bytes for each character.
    lines = (found[0] for found in re.finditer(r".*\n?", text))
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


class _Header(NamedTuple):
    score: tuple[int, ...]  # The separator with the highest score is used.
    position: int  # among the rows that are not empty


def _find_header(text: str, separator: str, used: set[str]) -> _Header:
    """Find the header, assuming this separator, and score how well the separator fits.

    The header is the row that names the most columns that the command uses. Among equals, it is the first
    row that is at least as wide as most rows.
    """
    rows = [cells for _, cells in islice(_rows(text, separator, strict=False), HEAD_ROWS)]
    if not rows:
        raise InputError("it is empty.")
    names_used = [len(used & {cell.casefold() for cell in cells}) for cells in rows]
    widths = [len(cells) for cells in rows]
    rows_by_width = Counter(widths)
    usual_width = max(rows_by_width, key=lambda width: (rows_by_width[width], width))
    at = max(range(len(rows)), key=lambda n: (names_used[n], widths[n] >= usual_width, -n))
    rows_fit = all(width <= widths[at] for width in widths[at:])
    is_table = rows_fit and widths[at] > 1 and at + 1 < len(rows)
    return _Header(score=(names_used[at], is_table, rows_fit, widths[at]), position=at)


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
        first_line, first_cells = rows[0]
        if all(re.fullmatch(_UNIT, cell) for cell in first_cells):
            raise InputError(f"line {first_line} looks like a row of units. Delete it.")
        last_line, last_cells = rows[-1]
        if re.fullmatch(r"(?i)(grand )?totals?:?", last_cells[0]):
            raise InputError(f"line {last_line} looks like a row of totals. If it is a trial, move it up.")


def parse_csv(text: str, used: set[str], *, lists: bool = False) -> list[dict[str, str]]:
    """Read a table's records. `used` are the columns to expect. With `lists`, `128,64` may be two numbers."""
    separators = SEPARATORS
    if stated := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own hint
        separators = stated[1]
        text = text[stated.end() - 1 :]  # Keep the line break, so that line numbers stay right.
    headers = {separator: _find_header(text, separator, used) for separator in separators}
    separator = max(headers, key=lambda each: headers[each].score)
    at = headers[separator].position
    line, header = next(islice(_rows(text, separator), at, None))
    repeated = [name for name, count in Counter(map(str.casefold, header)).items() if name and count > 1]
    if repeated:
        raise InputError(f"line {line}: two columns are named {repeated[0]!r:.40}.")

    def body() -> Iterator[Row]:
        return (row for row in islice(_rows(text, separator), at, None) if row[1] != header)

    # Count the rows before keeping any, so that a huge file is refused without filling the memory.
    check_trials(sum(1 for _ in islice(body(), limits.TRIALS + 1)))
    rows = list(body())
    _check_rows(header, rows, used, separator)
    mark = decimal_mark({cell for _, cells in rows for cell in cells}, separator)
    columns = {}
    for place, name in enumerate(header):
        if name:  # A column with no name is an index or a margin.
            column = {line: cells[place] if place < len(cells) else "" for line, cells in rows}
            columns[name] = read_column(name, column, mark, lists=lists)
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
