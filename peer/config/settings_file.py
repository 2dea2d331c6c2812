"""Read, check and write files of settings. An error names the file and the key."""

import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomli_w
from pydantic import BaseModel
from pydantic import ValidationError as Invalid

from meshpeer.peer.config.keys import write_private
from meshpeer.peer.config.settings import ProviderSettings, Settings
from meshpeer.peer.config.validation import describe
from meshpeer.protocol.errors import InputError

S = TypeVar("S", bound=Settings)


def _keys(model: type[BaseModel]) -> list[str]:
    """List the keys of a model and of all of its sections."""
    parts = (
        kind
        for field in model.model_fields.values()
        for kind in (field.annotation, *get_args(field.annotation))
    )
    inner = (kind for kind in parts if isinstance(kind, type) and issubclass(kind, Settings))
    return [*model.model_fields, *(key for kind in inner for key in _keys(kind))]


def check(model: type[S], fields: dict[str, Any], origin: object = None) -> S:
    try:
        return model.model_validate(fields)
    except Invalid as invalid:
        problem = describe(invalid.errors(), _keys(model), list(ProviderSettings.model_fields))
        raise InputError(f"In {origin}, {problem}" if origin else problem) from None


def load(model: type[S], path: Path) -> S:
    return check(model, read(path), path)


def read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"), parse_float=Decimal)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def save(settings: Settings, path: Path) -> None:
    write_private(path, tomli_w.dumps(settings.model_dump(exclude_none=True, exclude_unset=True)).encode())
