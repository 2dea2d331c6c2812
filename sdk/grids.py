"""A sweep's parameters, from a CSV, JSON Lines or YAML file or from Python, as one record a trial."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError
from meshpeer.sdk.documents import parse_yaml, read_text
from meshpeer.sdk.spreadsheets import parse_csv

Params = dict[str, Any]
Grid = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]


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
    parsed = parse_yaml(text, grid) if suffix in (".yaml", ".yml") else None
    try:
        if suffix in (".json", ".jsonl", ".ndjson") or (not suffix and text.lstrip()[:1] in ("{", "[")):
            values = _parse_json(text)
            whole = len(values) == 1 and (suffix == ".json" or isinstance(values[0], list))
            parsed = values[0] if whole else values
        elif suffix not in (".yaml", ".yml"):
            parsed = parse_csv(
                text, {name.casefold() for each in texts for name in re.findall(r"\{([^{}]+)\}", str(each))}
            )
        return _records(parsed)
    except InputError as error:
        raise InputError(f"In {grid}, {str(error)[0].lower()}{str(error)[1:]}") from None
