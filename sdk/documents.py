"""The text files that people write for us."""

import os
from pathlib import Path
from typing import Any

from meshpeer.protocol.errors import InputError

TEXT_BYTES, YAML_BYTES = 64 * 2**20, 4 * 2**20


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(Path(path).expanduser(), encoding="utf-8-sig") as file:
            text = file.read(TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as CSV UTF-8).") from None
    if len(text) > TEXT_BYTES:
        raise InputError(f"{path} is over 64 MiB.")
    if "\0" in text:
        raise InputError(f"{path} has NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def parse_yaml(text: str, origin: object) -> Any:
    """Every value stays the text that was typed: `1e-3`, `0.10`, `12.10` and `no` are not reinterpreted."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r:.40} is given twice", problem_mark=key.start_mark
                    )
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    if len(text) > YAML_BYTES:
        raise InputError(f"{origin} is over 4 MiB, the limit for YAML.")
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"In {origin}{line}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{origin} has a control character, or is nested too deeply.") from None
