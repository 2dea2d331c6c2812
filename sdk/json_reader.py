"""Parses JSON and JSON Lines grids. It counts the trials first, since parsed values take far more memory."""

import json
import re
from typing import Any

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError
from meshpeer.sdk.documents import check_trials

_decode = json.JSONDecoder().raw_decode
_NEXT = re.compile(r"[^\s,:]|\Z")


def _start_of_next(text: str, at: int) -> int:
    found = _NEXT.search(text, at)
    assert found
    return found.start()


def _count_values(text: str, at: int) -> tuple[int, int]:
    """Count the values up to a closing bracket or the text's end. Return the count and where it stopped."""
    count = 0
    at = _start_of_next(text, at)
    while count <= limits.TRIALS and at < len(text) and text[at] != "]":
        _, end = _decode(text, at)
        at = _start_of_next(text, end)
        count += 1
    return count, at


def _count_combinations(text: str, at: int, *, crossed: bool) -> int:
    """Count the trials in the object that opens at `at`.

    If `crossed`, that is the product of the lengths of its lists. Otherwise it is the length of the longest.
    """
    count = 1
    at = _start_of_next(text, at + 1)
    while count <= limits.TRIALS and at < len(text) and text[at] != "}":
        if text[at] == "[":
            length, end = _count_values(text, at + 1)
            count = max(count, count * length if crossed else length)
            end += 1
        else:
            _, end = _decode(text, at)
        at = _start_of_next(text, min(end, len(text)))
    return count


def _check_size(text: str, *, crossed: bool) -> None:
    at = _start_of_next(text, 0)
    if text.startswith("{", at):
        check_trials(_count_combinations(text, at, crossed=crossed))
    count, _ = _count_values(text, at + 1 if text.startswith("[", at) else at)
    check_trials(count)


def parse_json(text: str, *, crossed: bool) -> Any:
    """Parse one JSON value, or one on each line.

    A single object is one trial, unless its lists are `crossed`.
    """
    values = []
    try:
        _check_size(text, crossed=crossed)
        at = _start_of_next(text, 0)
        while at < len(text):
            value, end = _decode(text, at)
            values.append(value)
            at = _start_of_next(text, end)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: it is not valid JSON from column {error.colno} on.") from None
    except RecursionError:
        raise InputError("it is nested too deeply.") from None
    if len(values) == 1 and (crossed or isinstance(values[0], list)):
        return values[0]
    return values
