"""Strict models in msgpack: the one place where a stranger's bytes become values."""

from typing import Annotated, Any, TypeVar

import msgpack
from blake3 import blake3
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from meshpeer.protocol import limits
from meshpeer.protocol.errors import PeerFault
from meshpeer.protocol.text import printable

Amount = Annotated[int, Field(ge=0, le=limits.AMOUNT)]
MAX_COUNT = 2**62 - 1
Count = Annotated[int, Field(ge=0, lt=MAX_COUNT + 1)]
Duration = Annotated[int, Field(ge=0, le=limits.DURATION_MS)]
Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]
Text = Annotated[str, AfterValidator(lambda text: printable(text[: limits.TEXT_CHARS]))]
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")]
PeerId = Annotated[str, Field(pattern=r"^12D3KooW[1-9A-HJ-NP-Za-km-z]{44}$")]
Address = Annotated[str, Field(pattern=r"^0x[0-9a-fA-F]{40}$"), AfterValidator(str.lower)]


class Model(BaseModel):
    """The base of all wire models. Unknown fields are ignored, so that a later release can add some."""

    model_config = ConfigDict(frozen=True, strict=True, extra="ignore")


M = TypeVar("M", bound=Model)


def digest(data: bytes) -> bytes:
    return blake3(data).digest()


def dump(value: object) -> bytes:
    data: bytes = msgpack.packb(value)
    return data


def load(data: bytes, max_items: int = limits.LIST_ITEMS) -> Any:
    try:
        return msgpack.unpackb(data, use_list=False, max_array_len=max_items, max_map_len=limits.LIST_ITEMS)
    except (ValueError, TypeError) as error:
        raise PeerFault(f"malformed data ({type(error).__name__})") from None


def validate(model: type[M], value: object) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))
        if first["type"] == "value_error":  # from one of our own checks
            problem = str(first["ctx"]["error"])
        else:
            problem = "is missing" if first["type"] == "missing" else "is not valid"
        raise PeerFault(printable(f"malformed {model.__name__.lower()}: {where:.80} {problem}")) from None


def pack(model: Model) -> bytes:
    return dump(model.model_dump())


def unpack(model: type[M], data: bytes, max_items: int = limits.LIST_ITEMS) -> M:
    return validate(model, load(data, max_items))
