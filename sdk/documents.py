"""Reads the text files that users write, such as job files and grids."""

import os
from pathlib import Path

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError

TEXT_BYTES = 64 * 2**20


class Unquoted(str):
    """Text that had no quotes, so its writer may have meant a number."""

    __slots__ = ()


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


def check_trials(count: int) -> None:
    """Refuse a grid that is too large. Readers stop counting once they are past the limit."""
    if count > limits.TRIALS:
        raise InputError(f"The grid has at least {count:,} trials, and the limit is {limits.TRIALS:,}.")
