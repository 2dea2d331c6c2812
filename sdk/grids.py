"""A sweep's parameters, from a CSV, JSON Lines or YAML file or from Python, as one record a trial."""

import csv
import io
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError
from meshpeer.sdk.documents import parse_yaml, read_text

Params = dict[str, Any]
Grid = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]

SEPARATORS = ",;\t|"
HEAD_ROWS = 50  # in which the header must be
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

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


def _mend_decimals(name: str, column: list[tuple[int, str]]) -> list[str]:
    """A spreadsheet that separates with something else than commas writes 0.5 as 0,5."""
    with_comma = [(line, cell) for line, cell in column if "," in cell]
    if not all(_DECIMAL_COMMA.fullmatch(cell) for _, cell in with_comma):
        return [cell for _, cell in column]
    if with_comma and all(_OR_THOUSANDS.fullmatch(cell) for _, cell in with_comma):
        line, cell = with_comma[0]
        plain, point = cell.replace(",", ""), cell.replace(",", ".")
        raise InputError(
            f"line {line}: {name} is {cell}, which could be {plain} or {point}. Write one of those."
        )
    return [cell.replace(",", ".") for _, cell in column]


def _parse_csv(text: str, used: set[str]) -> list[Params]:
    separators = SEPARATORS
    if stated := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own hint
        separators, text = stated[1], text[stated.end() - 1 :]
    readings = {separator: _header(_rows(text, separator, HEAD_ROWS), used) for separator in separators}
    separator = max(readings, key=lambda each: readings[each][0])
    (line, header), *rows = _rows(text, separator, limits.TRIALS + HEAD_ROWS + 1)[readings[separator][1] :]
    if twice := [name for name, count in Counter(map(str.casefold, header)).items() if name and count > 1]:
        raise InputError(f"line {line}: two columns are named {twice[0]!r:.40}.")
    for line, cells in rows:
        if len(cells) > len(header):
            raise InputError(
                f"line {line} has {len(cells)} cells, and the header {len(header)}. "
                f"Quote a value that has {separator!r}."
            )
    rows = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows if cells != header]
    columns = {}
    for at, name in enumerate(header):
        column = [(line, cells[at]) for line, cells in rows]
        empty = [line for line, cell in column if not cell]
        if (
            empty
            and name.casefold() in used
            and (lone := [n for n, cells in rows if n in empty[-1:] and not any(cells[1:])])
            and at
        ):
            raise InputError(
                f"line {lone[0]} has one cell alone. Delete it if it is a note, or fill in its {name}."
            )
        if name:  # one with no name is an index, or a margin
            columns[name] = [cell for _, cell in column] if separator == "," else _mend_decimals(name, column)
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _parse_json(text: str) -> Any:
    """One value, or one a line. A file of one line is one trial."""
    decoder, values, at = json.JSONDecoder(), [], 0
    try:
        while start := re.compile(r"[^\s,]").search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: {error.msg}.") from None
    except RecursionError:
        raise InputError("it is nested too deeply.") from None
    return values


def _cross(axes: Mapping[str, Any]) -> Iterable[Params]:
    lists = [
        list(islice(v, limits.TRIALS + 1))
        if isinstance(v, Iterable) and not isinstance(v, str | bytes | Mapping)
        else [v]
        for v in axes.values()
    ]
    if (count := math.prod(map(len, lists))) > limits.TRIALS:
        raise InputError(f"The grid has {count:,} trials, and the limit is {limits.TRIALS:,}.")
    return (dict(zip(axes, values, strict=True)) for values in product(*lists))


def _plain(value: Any, depth: int = 0) -> Any:
    """What JSON can carry. YAML's aliases can make a small file vast, so depth and length are bounded."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if not isinstance(value, Mapping | list | tuple):
        return str(value)
    if depth == 2 or len(value) > 1000:
        raise InputError("A parameter is nested over 2 deep, or has over 1,000 items.")
    if isinstance(value, Mapping):
        return {str(key): _plain(inner, depth + 1) for key, inner in value.items()}
    return [_plain(inner, depth + 1) for inner in value]


def _records(grid: Any) -> list[Params]:
    if not isinstance(grid, Iterable) or isinstance(grid, str):
        raise InputError("A grid is a list of records, or a list of values for each name.")
    records = list(islice(_cross(grid) if isinstance(grid, Mapping) else grid, limits.TRIALS + 1))
    if not 0 < len(records) <= limits.TRIALS:
        raise InputError(f"The grid has {f'over {limits.TRIALS:,}' if records else 'no'} trials.")
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or not record:
            raise InputError(f"Trial {number} should name its parameters, as in {{'lr': 0.1}}.")
    return [{str(name): _plain(value) for name, value in record.items()} for record in records]


def read_grid(grid: Grid, texts: Sequence[object] = ()) -> list[Params]:
    """`texts` are the command and variables: the names in their braces tell a header from a title."""
    if not isinstance(grid, str | os.PathLike):
        return _records(grid.to_dict("records") if hasattr(grid, "to_dict") else grid)
    text, suffix = read_text(grid), Path(grid).suffix.lower()
    if suffix in (".yaml", ".yml"):
        parsed = parse_yaml(text, grid)
    try:
        if suffix in (".json", ".jsonl", ".ndjson") or (
            suffix not in (".yaml", ".yml", ".csv", ".tsv") and text.lstrip()[:1] in ("{", "[")
        ):
            values = _parse_json(text)
            parsed = (
                values[0]
                if len(values) == 1 and (suffix == ".json" or isinstance(values[0], list))
                else values
            )
        elif suffix not in (".yaml", ".yml"):
            used = {name.casefold() for each in texts for name in re.findall(r"\{([^{}]+)\}", str(each))}
            parsed = _parse_csv(text, used)
        return _records(parsed)
    except InputError as error:
        raise InputError(f"In {grid}, {str(error)[0].lower()}{str(error)[1:]}") from None
