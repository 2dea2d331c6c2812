"""A job's options as people give them, turned into the API's units."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict
from urllib.parse import urlencode

from meshpeer.protocol.errors import InputError
from meshpeer.protocol.text import did_you_mean, parse_days, parse_duration_ms
from meshpeer.sdk.jobs import absolute, units

if TYPE_CHECKING:
    from decimal import Decimal


class Options(TypedDict, total=False):
    gpu: str | None
    image: str | None
    registry_login: str | None  # the name of a variable that holds USER:PASSWORD
    dir: str | os.PathLike[str] | None
    out: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    secrets: Sequence[str] | None  # names in this process's environment
    max_price: "str | Decimal | None"  # USDC for a GPU-hour
    budget: "str | Decimal | None"  # USDC
    timeout: str | float | None  # "8h", or seconds
    stall_timeout: str | float | None
    resume: str | None  # a job's id
    prepay: str | float | None
    new_host_limit: "str | Decimal | None"  # USDC
    retries: int | None


def submission(command: Sequence[str], options: Options) -> dict[str, Any]:
    if isinstance(command, str):
        raise InputError(f"A command is a list of arguments. For a shell, use ['sh', '-c', {command!r:.60}].")
    body: dict[str, Any] = {"id": os.urandom(6).hex(), "command": [_argument(part) for part in command]}
    given: Mapping[str, Any] = options
    for name, value in given.items():
        if name not in Options.__optional_keys__:
            raise InputError(f"There is no option {name!r}.{did_you_mean(name, Options.__optional_keys__)}")
        if value is not None:
            body[f"{name}_ms" if name in ("timeout", "stall_timeout", "prepay") else name] = _convert(
                name, value
            )
    return body


def _argument(part: object) -> object:
    return os.fspath(part) if isinstance(part, os.PathLike) else part


def _convert(name: str, value: Any) -> object:
    match name:
        case "dir" if not os.path.isdir(os.path.expanduser(value)):
            raise InputError(f"{os.fspath(value)!r} is not a folder, so it cannot be the job's directory.")
        case "out" if os.path.isfile(os.path.expanduser(value)):
            raise InputError(f"{os.fspath(value)!r} is a file, so it cannot receive the outputs.")
        case "dir" | "out":
            return absolute(value)
        case "env" if isinstance(value, Mapping):
            return dict(value)
        case "registry_login":
            return _secret(value)
        case "secrets":
            return {secret: _secret(secret) for secret in ([value] if isinstance(value, str) else value)}
        case "max_price" | "budget" | "new_host_limit":
            return units(name, value)
        case "timeout" | "stall_timeout" | "prepay":
            seconds = value.total_seconds() if hasattr(value, "total_seconds") else value
            return parse_duration_ms(f"{seconds:f}s" if isinstance(seconds, int | float) else str(seconds))
    return value


def _secret(name: str) -> str:
    if not name.isidentifier():
        raise InputError("A secret is named, not typed. Export it in a variable, and pass only that name.")
    if name not in os.environ:
        raise InputError(f"The secret {name!r} is not in your environment. Export it first.")
    return os.environ[name]


def question(by: str | None, since: object, until: object, reconcile: bool) -> str:
    """The query for either side's books."""
    first, last = since and parse_days(str(since))[0], until and parse_days(str(until))[1]
    if first and last and str(first) > str(last):
        raise InputError(f"The period ends on {last}, before it starts on {first}.")
    asked = {"by": by, "since": first, "until": last, "reconcile": reconcile}
    return urlencode({name: value for name, value in asked.items() if value})
