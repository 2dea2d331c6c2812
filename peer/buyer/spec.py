"""What a user asks for."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, model_validator

from meshpeer.gpu.spec import parse_spec
from meshpeer.market.matching import Demand
from meshpeer.protocol import limits
from meshpeer.protocol.images import check_image
from meshpeer.protocol.records import Need

ARGUMENT_BYTES = 128 * limits.KIB - 1  # Linux's limit
ARGUMENTS = limits.LIST_ITEMS


def _absolute(path: str) -> str:
    if not Path(path).is_absolute() or b"\0" in path.encode():
        raise ValueError("must be an absolute path")
    return path


def _argument(text: str) -> str:
    if "\0" in text or len(text.encode()) > ARGUMENT_BYTES:
        raise ValueError("must be under 128 KiB, with no NUL character")
    return text


def _variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r:.40} is not a variable's name")
    if name.endswith("_VISIBLE_DEVICES") or name in ("MESH_OUTPUT", "MESH_CHECKPOINT", "MESH_JOB"):
        raise ValueError(f"{name} is set by the host")
    return name


Folder = Annotated[str, AfterValidator(_absolute)]
Units = Annotated[StrictInt, Field(ge=0, le=limits.AMOUNT)]
Argument = Annotated[str, AfterValidator(_argument)]
Variables = Annotated[dict[Annotated[str, AfterValidator(_variable)], Argument], Field(max_length=1024)]


class Program(BaseModel):
    """What to run, and on what."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    command: Annotated[list[Argument], Field(min_length=1, max_length=ARGUMENTS)]
    gpu: Annotated[str, Field(max_length=100)] = "any"
    image: Annotated[str, AfterValidator(check_image)] | None = None
    registry_login: Annotated[str, Field(pattern=r"^[^:]+:.", max_length=16_000)] | None = Field(
        default=None, repr=False, exclude=True
    )
    env: Variables = {}

    @property
    def environment(self) -> dict[str, str]:
        return self.env

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        texts = [*self.command, *self.environment, *self.environment.values()]
        if sum(len(text.encode()) for text in texts) > limits.COMMAND_BYTES:
            raise ValueError("The command and its environment are over 1 MiB. Send the data in a file.")
        parse_spec(self.gpu)
        return self

    @property
    def need(self) -> Need:
        need = parse_spec(self.gpu)
        return need.model_copy(update={"container": True}) if self.image else need


class JobSpec(Program):
    """Money is in the token's smallest unit."""

    dir: Folder | None = None
    out: Folder | None = None
    secrets: Variables = Field(default={}, repr=False, exclude=True)  # excluded, so never stored or shown
    max_price: Units | None = None
    budget: Units | None = None
    new_host_limit: Units | None = None
    timeout_ms: Annotated[StrictInt, Field(gt=0, le=limits.DURATION_MS)] | None = None
    prepay_ms: Annotated[StrictInt, Field(gt=0)] | None = None
    stall_timeout_ms: Annotated[StrictInt, Field(gt=0, le=limits.DURATION_MS)] | None = None
    resume: Annotated[str, Field(max_length=64)] | None = None  # a job whose checkpoint it starts from
    retries: Annotated[StrictInt, Field(ge=0, le=100)] = 3

    @model_validator(mode="after")
    def _can_be_prepaid(self) -> Self:
        if (self.prepay_ms or 0) > limits.PREPAY_MS:
            raise ValueError("A job can be prepaid for 7 days at most.")
        return self

    @property
    def environment(self) -> dict[str, str]:
        return self.env | self.secrets

    @property
    def has_secrets(self) -> bool:
        return bool(self.secrets or self.registry_login)

    @property
    def demand(self) -> Demand:
        return Demand(self.need, 0 if self.budget == 0 else self.max_price)
