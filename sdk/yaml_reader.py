"""Parses YAML with limits on time and memory. Every scalar stays the text that was typed."""

import re
from functools import cache, cached_property
from typing import Any

import yaml
from yaml.parser import ParserError
from yaml.scanner import ScannerError

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError
from meshpeer.sdk.documents import Unquoted

YAML_BYTES = 4 * limits.MIB
DEPTH = 32
VALUES = YAML_BYTES  # only aliases can make more values than the file has bytes
_Parser = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


def _error(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


class _Reader:
    """Builds values from the parser's events, so that it can stop as soon as a bound is passed."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._next: Any = _Parser(text).get_event
        self._anchors: dict[str, tuple[Any, int]] = {}  # each value, and how many values it holds
        self._count = 0
        self._unquoted = cache(Unquoted)  # a large grid repeats a few names and values

    @cached_property
    def _lines(self) -> list[str]:
        return self._text.splitlines()

    def document(self) -> Any:
        self._next()  # the start of the stream
        if isinstance(self._next(), yaml.StreamEndEvent):
            return None
        value = self._value(self._next(), depth=0)
        self._next()  # the end of the document
        event = self._next()
        if not isinstance(event, yaml.StreamEndEvent):
            raise _error(event, "a second document starts here, and only one is read")
        return value

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        counted_before = self._count
        self._count += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            text = self._with_continued_lines(event) if "\\ " in event.value else event.value
            value = self._unquoted(text) if event.implicit[0] else text
        elif depth == DEPTH:
            raise _error(event, "it is nested too deeply")
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(depth + 1)
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - counted_before
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _error(event, f"*{event.anchor:.40} names no anchor. If it is a pattern, put it in quotes")
        value, count = self._anchors[event.anchor]
        self._count += count
        if self._count > VALUES:
            raise _error(event, f"its aliases make over {VALUES:,} values")
        return value

    def _list(self, depth: int) -> list[Any]:
        items: list[Any] = []
        while True:
            event = self._next()
            if isinstance(event, yaml.SequenceEndEvent):
                return items
            if len(items) == limits.TRIALS:
                raise _error(event, f"a list has over {limits.TRIALS:,} items, which is the limit")
            items.append(self._value(event, depth))

    def _mapping(self, depth: int) -> dict[str, Any]:
        items: dict[str, Any] = {}
        while True:
            event = self._next()
            if isinstance(event, yaml.MappingEndEvent):
                return items
            key = self._value(event, depth)
            if not isinstance(key, str):
                raise _error(event, "a key should be plain text. Put a value that has { or [ in quotes")
            if key in items:
                raise _error(event, f"{key!r:.40} is given twice")
            items[key] = self._value(self._next(), depth)

    def _with_continued_lines(self, event: Any) -> str:
        """Restore each line break that followed a backslash.

        YAML folds a line break into a space, and a shell reads a backslash before a space as part of a word.
        """
        # A literal block folds no lines, and double quotes have their own way to continue a line.
        if event.style in ("|", '"'):
            return str(event.value)
        first, *rest = self._lines[event.start_mark.line : event.end_mark.line + 1]
        source = rest if event.style == ">" else [first[event.start_mark.column :], *rest]
        # This yields, for each backslash in the source, whether it ends its line.
        ends_line = (bool(found[1]) for found in re.finditer(r"\\([ \t]*\n)?", "\n".join(source)))

        def restored(backslash: re.Match[str]) -> str:
            return "\\\n " if next(ends_line) and backslash[1] else backslash[0]

        return re.sub(r"\\( *)", restored, event.value)


def _advice(parsing: str, lines: list[str]) -> str:
    """Suggest a fix, from what the parser was reading and from the line at which it stopped."""
    if "alias" in parsing:
        return "Put a value that starts with * in quotes."
    if any(line.lstrip(" ").startswith("\t") for line in lines):
        return "Indent with spaces, not with tabs."
    if "flow" in parsing or "quoted" in parsing:
        return "A bracket or a quote before this point is not closed."
    return "Check its indentation, and put a value in quotes if it has `: ` or starts with a symbol."


def parse_yaml(text: str, origin: object) -> Any:
    """Parse one document. Every scalar stays text: `1e-3`, `0.10`, `12.10` and `no` are not reinterpreted."""
    if len(text) > YAML_BYTES:
        raise InputError(f"{origin} is over 4 MiB, the limit for YAML.")
    try:
        return _Reader(text).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        if not isinstance(error, ScannerError | ParserError):
            raise InputError(f"In {origin}{line}: {error.problem}.") from None  # _Reader's own words
        advice = _advice(error.context or "", text.split("\n")[mark.line : mark.line + 1] if mark else [])
        raise InputError(f"In {origin}{line}: it is not valid YAML. {advice}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} has a control character.") from None
