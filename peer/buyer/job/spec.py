"""What a user asks for."""

import posixpath
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from meshpeer.gpu.spec import parse_spec
from meshpeer.market.matching import Demand
from meshpeer.peer.buyer.job.kinds import JOB_KINDS, JobKind, KindName
from meshpeer.peer.config.field_types import shaped
from meshpeer.protocol import limits
from meshpeer.protocol.browser_tasks import read_order, require_kind
from meshpeer.protocol.images import check_image
from meshpeer.protocol.job_options import JOB_OPTIONS
from meshpeer.protocol.manifest import check_path
from meshpeer.protocol.messages import Layout
from meshpeer.protocol.records import WEBGPU, Need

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


def _input_path(path: str) -> str:
    check_path(path.encode())
    return path


def _in_working_directory(path: str) -> str:
    plain = posixpath.normpath(path)
    if posixpath.isabs(plain) or plain.partition("/")[0] in ("..", "~") or not path:
        raise ValueError(f"{path!r:.60} is not inside the job's working directory. Give a relative path")
    if len(plain) > limits.PATTERN_CHARS:
        raise ValueError(f"must be at most {limits.PATTERN_CHARS} characters")
    return plain if plain == "." else _input_path(plain)


def _input_url(url: str) -> str:
    if not re.fullmatch(r"(https?|s3|hf)://[^\0-\x1f/][^\0-\x1f]{0,8000}", url):
        raise ValueError("must start with https://, http://, s3:// or hf://")
    return url


Size = Annotated[StrictInt, Field(ge=0, lt=2**62)]
Replicas = Annotated[StrictInt, Field(ge=1, le=limits.REPLICAS)]
Inputs = dict[Annotated[str, AfterValidator(_input_path)], Annotated[str, AfterValidator(_input_url)]]
Folder = Annotated[str, AfterValidator(_absolute)]
Units = Annotated[StrictInt, Field(ge=0, le=limits.AMOUNT)]
Argument = Annotated[str, AfterValidator(_argument)]
VariableName = Annotated[str, Field(max_length=1000), AfterValidator(_variable)]
WorkPath = Annotated[str, AfterValidator(_in_working_directory)]
Variables = Annotated[dict[VariableName, Argument], Field(max_length=1024)]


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
    outputs: Annotated[list[WorkPath], Field(max_length=limits.OUTPUT_PATTERNS)] = []  # patterns
    checkpoint: WorkPath | None = None  # a folder, in place of the one that the host provides
    collect_changes: StrictBool = False  # as with `out`: for a client that will fetch the outputs itself
    secrets: Variables = Field(default={}, repr=False, exclude=True)  # excluded, so never stored or shown
    secret_names: Annotated[list[VariableName], Field(max_length=1024)] = []  # a stored one needs no value
    registry_login_name: VariableName | None = None
    max_price: Units | None = None
    budget: Units | None = None
    new_host_limit: Units | None = None
    timeout_ms: Annotated[StrictInt, Field(gt=0, le=limits.DURATION_MS)] | None = None
    prepay_ms: Annotated[StrictInt, Field(gt=0)] | None = None
    stall_timeout_ms: Annotated[StrictInt, Field(gt=0, le=limits.DURATION_MS)] | None = None
    resume: Annotated[str, Field(max_length=64)] | None = None  # a job whose checkpoint it starts from
    retries: Annotated[StrictInt, Field(ge=0, le=100)] = 3
    vram_bytes: Size = 0
    ram_bytes: Size = 0
    disk_bytes: Size = 0
    cpus: Size = 0
    cuda: Annotated[str, shaped(r"\d{1,3}(\.\d{1,3}){0,2}", "12.4")] | None = None
    nvlink: StrictBool = False
    region: Annotated[
        list[Annotated[str, shaped(r"[a-z0-9][a-z0-9-]{0,62}", "eu or us-west")]], Field(max_length=32)
    ] = []
    inputs: Annotated[Inputs, Field(max_length=limits.INPUTS)] = {}  # the URL for each path in its directory
    port: Annotated[StrictInt, Field(ge=1, le=65_535)] | None = None
    ready: Annotated[str, shaped(r"/[!-~]{0,1000}", "/health")] | None = None
    replicas: tuple[Replicas, Replicas] | None = None  # the least and the most
    concurrency: Annotated[StrictInt, Field(ge=1, le=limits.CONNECTIONS_TO_PORT)] | None = None
    fallback: StrictBool = False  # to the user's own cloud account
    nodes: Annotated[StrictInt, Field(ge=1, le=limits.NODES)] = 1
    parallel: Annotated[StrictInt, Field(ge=1, le=limits.PARALLEL)] | None = None  # which makes it a sweep

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        kinds = {
            "A sweep": self.parallel,
            "--nodes": self.nodes > 1,
            "--port": self.port,
            "--prepay": self.prepay_ms,
        }
        if len(given := [name for name, value in kinds.items() if value]) > 1:
            raise ValueError(f"{given[0]} cannot go with {given[1]}.")
        if not self.port and (self.replicas or self.ready or self.concurrency):
            raise ValueError("--replicas, --ready and --concurrency are for a service. Give its --port.")
        if self.replicas and self.replicas[0] > self.replicas[1]:
            raise ValueError("Give the least number of replicas first, as in 1-4.")
        if (self.parallel or self.replicas) and self.resume:
            raise ValueError("--resume is for one job's checkpoint. To go on with a sweep, run it again.")
        if self.parallel and self.checkpoint:
            raise ValueError("A sweep's trials start again, so --checkpoint has no use. Try --outputs.")
        if self.checkpoint == ".":
            raise ValueError("--checkpoint is a folder inside the working directory, such as `outputs`.")
        return self

    @model_validator(mode="after")
    def _can_fall_back(self) -> Self:
        """Refuse a job that would run on a cloud with one of its conditions dropped."""
        if not self.fallback:
            return self
        unmet = ["a sweep"] if self.parallel else []
        for option in JOB_OPTIONS:
            field = JobSpec.model_fields.get(option.field)
            if field and not option.works_on_cloud and getattr(self, option.field) != field.default:
                unmet.append(option.flag)
        if self.registry_login_name:
            unmet.append("--registry-login")
        if parse_spec(self.gpu).form:
            unmet.append("a GPU's form")
        if unmet:
            raise ValueError(f"--fallback cannot go with {unmet[0]}, which only the mesh provides for.")
        return self

    @model_validator(mode="after")
    def _suits_a_browser(self) -> Self:
        if (need := self.need).family == WEBGPU:
            (require_kind if self.parallel else read_order)(self.command)  # a sweep's has placeholders
            if need.count > 1 or need.container or need.enclosed or need.internet or self.fallback:
                raise ValueError(
                    "A browser is one GPU, with no image, port, URL input or fallback. For many, use a sweep."
                )
        return self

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
    def missing_secrets(self) -> list[str]:
        login = [self.registry_login_name] if self.registry_login_name and not self.registry_login else []
        return [name for name in self.secret_names if name not in self.secrets] + login

    @property
    def layout(self) -> Layout:
        return Layout(
            checkpoint=self.checkpoint,
            outputs=tuple("*" if pattern == "." else pattern for pattern in self.outputs),
            collect_changes=self.collect_changes or bool(self.out),
        )

    @property
    def kind(self) -> KindName:
        if self.parallel:
            return "sweep"
        if self.port:
            return "service"
        return "nodes" if self.nodes > 1 else "job"

    @property
    def traits(self) -> JobKind:
        return JOB_KINDS[self.kind]

    @property
    def lease_timeout_ms(self) -> int:
        """The longest that one lease may run. A sweep's --timeout is for each trial, not for its leases."""
        if self.traits.runs_trials:
            return limits.DURATION_MS
        return self.timeout_ms or limits.DURATION_MS

    @property
    def has_members(self) -> bool:
        return bool(self.parallel or self.replicas or self.nodes > 1)

    @property
    def most_leases(self) -> int:
        return self.parallel or (self.replicas[1] if self.replicas else self.nodes)

    @property
    def need(self) -> Need:
        gpus = super().need
        more = {
            "vram_bytes": max(gpus.vram_bytes, self.vram_bytes),
            "enclosed": self.traits.needs_own_network,
            "wired": self.traits.has_ranks,
            "internet": bool(self.inputs),
            "linked": self.nvlink,
            "regions": tuple(self.region),
        }
        return gpus.model_copy(
            update=more | {name: getattr(self, name) for name in ("cuda", "cpus", "ram_bytes", "disk_bytes")}
        )

    @property
    def demand(self) -> Demand:
        return Demand(self.need, 0 if self.budget == 0 else self.max_price)
