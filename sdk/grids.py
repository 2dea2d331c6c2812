"""Reads a sweep's grid from a CSV, JSON Lines or YAML file, or from Python. Each trial becomes one record."""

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
from meshpeer.sdk.documents import TEXT_BYTES, Unquoted, check_trials, read_text
from meshpeer.sdk.json_reader import parse_json
from meshpeer.sdk.spreadsheets import parse_csv

Params = dict[str, Any]
Grid = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]

_WORDS = {"true": True, "false": False, "null": None, "~": None}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,99})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def _parse_scalar(text: str) -> Any:
    """Parse an unquoted YAML scalar. If YAML's versions disagree, as on `010` and `no`, it stays text."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _to_json_value(value: Any, depth: int = 0) -> Any:
    """Convert a parameter to what JSON can carry."""
    if isinstance(value, Unquoted):
        # A list or a mapping reaches the command as JSON, where text would get quotes that nobody typed.
        return _parse_scalar(str(value)) if depth else str(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if not isinstance(value, Mapping | list | tuple):
        return str(value)
    if depth == 2 or len(value) > 1000:
        raise InputError("A parameter is nested over 2 deep, or has over 1,000 items.")
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(inner, depth + 1) for key, inner in value.items()}
    return [_to_json_value(inner, depth + 1) for inner in value]


def _cross(grid: Mapping[str, Any]) -> list[Params]:
    """Make every combination of the values, unless there would be too many to send."""
    axes: dict[str, list[Any]] = {}
    count = 1
    for name, given in grid.items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        values = list(islice(given, limits.TRIALS + 1)) if is_list else [given]
        if not values:
            raise InputError(f"The list for {str(name)!r:.40} is empty, so there are no trials.")
        count *= len(values)
        check_trials(count)
        axes[str(name)] = [_to_json_value(value) for value in values]
    trial_bytes = sum(len(name) + len(json.dumps(values)) / len(values) for name, values in axes.items())
    if count * trial_bytes > TEXT_BYTES:
        raise InputError(f"The grid's {count:,} trials are over 64 MiB together. Send long values in files.")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _records(grid: Any) -> list[Params]:
    if not isinstance(grid, Iterable) or isinstance(grid, str):
        raise InputError("A grid is a list of records, or a list of values for each name.")
    if isinstance(grid, Mapping) and grid:
        return _cross(grid)
    records = list(islice(grid, limits.TRIALS + 1))
    check_trials(len(records))
    if not records:
        raise InputError("The grid has no trials.")
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or not record:
            raise InputError(f"Trial {number} should name its parameters, as in {{'lr': 0.1}}.")
    return [{str(name): _to_json_value(value) for name, value in record.items()} for record in records]


def _parse_json_or_csv(text: str, suffix: str, texts: Sequence[object]) -> Any:
    if suffix in (".json", ".jsonl", ".ndjson") or (not suffix and re.match(r"\s*[{\[]", text)):
        return parse_json(text, crossed=suffix == ".json")
    placeholders = {name.casefold() for each in texts for name in re.findall(r"\{([^{}]+)\}", str(each))}
    return parse_csv(text, placeholders, lists=True)


def read_grid(grid: Grid, texts: Sequence[object] = ()) -> list[Params]:
    """Read a grid, and return the parameters of each trial.

    `texts` are the command and the variables. Their placeholders tell a CSV file's header from a title.
    """
    if not isinstance(grid, str | os.PathLike):
        return _records(grid.to_dict("records") if hasattr(grid, "to_dict") else grid)
    text = read_text(grid)
    suffix = Path(grid).suffix.lower()
    is_yaml = suffix in (".yaml", ".yml")
    if is_yaml:
        from meshpeer.sdk.yaml_reader import parse_yaml  # PyYAML is slow to import.

        parsed = parse_yaml(text, grid)  # This is outside the `try`, since its errors name the file already.
    try:
        if not is_yaml:
            parsed = _parse_json_or_csv(text, suffix, texts)
        return _records(parsed)
    except InputError as error:
        message = str(error)
        raise InputError(f"In {grid}, {message[0].lower()}{message[1:]}") from None
