"""Every option of a job, declared once. Standard library only, since each command imports it.

The command line's flags, the job file's keys, the SDK's conversions and the list of what `--fallback` accepts
are all made from this table. To add an option, add a row here, its type to `sdk.options.Options`, and its
field to `peer.buyer.job.spec.JobSpec`. A test fails until all three agree.
"""

from typing import Literal, NamedTuple

from meshpeer.protocol import limits

Kind = Literal[
    "text",
    "count",
    "switch",
    "usdc",
    "duration",
    "size",
    "gpu",
    "version",
    "job",  # the id of another
    "upload_folder",  # on the user's machine
    "download_folder",
    "work_path",  # in the job's working directory
    "patterns",
    "regions",
    "variables",
    "secret",  # the name of one
    "secrets",
    "inputs",
    "replicas",
]
REPEATED: frozenset[Kind] = frozenset({"patterns", "regions", "variables", "secrets", "inputs"})
_UNIT_OF_FIELD: dict[Kind, str] = {"duration": "_ms", "size": "_bytes"}


class JobOption(NamedTuple):
    name: str  # in the SDK and the job file
    kind: Kind
    metavar: str
    help: str
    singular: str | None = None  # the flag of a repeated option, where that differs from its name
    commands: tuple[str, ...] = ("run", "sweep")
    bounds: tuple[int, int | None] = (1, None)  # of a count
    is_need: bool = False  # whether a job file may list it under `needs`
    works_on_cloud: bool = False  # if not, a job that has it may not fall back

    @property
    def flag(self) -> str:
        return "--" + (self.singular or self.name).replace("_", "-")

    @property
    def field(self) -> str:
        """Its name in the HTTP API, which gives the unit."""
        return self.name + _UNIT_OF_FIELD.get(self.kind, "")


_RUN, _SWEEP = ("run",), ("sweep",)

JOB_OPTIONS = (
    JobOption(
        "parallel",
        "count",
        "N",
        "Most trials at once. Default: 8.",
        commands=_SWEEP,
        bounds=(1, limits.PARALLEL),
    ),
    JobOption(
        "fresh", "switch", "", "Also run the trials that succeeded in an earlier run.", commands=_SWEEP
    ),
    JobOption(
        "gpu",
        "gpu",
        "SPEC",
        "h100, h100-sxm:8, 80GB, a100-80gb:2. Default: one of any kind.",
        works_on_cloud=True,
    ),
    JobOption("image", "text", "REF", "Container image.", works_on_cloud=True),
    JobOption("registry_login", "secret", "NAME", "A variable that holds USER:PASSWORD for the image."),
    JobOption(
        "dir",
        "upload_folder",
        "DIR",
        "Upload as the working directory, less what is ignored.",
        works_on_cloud=True,
    ),
    JobOption(
        "inputs", "inputs", "[PATH=]URL", "The host downloads it: https://, s3:// or hf://.", singular="input"
    ),
    JobOption(
        "out",
        "download_folder",
        "DIR",
        "Receives the outputs: $MESH_OUTPUT, or else what the job wrote.",
        works_on_cloud=True,
    ),
    JobOption("outputs", "patterns", "PATTERN", "Paths in the working directory that are outputs."),
    JobOption("env", "variables", "K=V", "Set a variable.", works_on_cloud=True),
    JobOption(
        "secrets",
        "secrets",
        "NAME",
        "From your environment, or else stored.",
        singular="secret",
        works_on_cloud=True,
    ),
    JobOption("vram", "size", "40GB", "Least for each GPU.", is_need=True, works_on_cloud=True),
    JobOption("cuda", "version", "12.4", "Least version that the driver supports.", is_need=True),
    JobOption("nvlink", "switch", "", "All its GPUs must be linked.", is_need=True),
    JobOption("cpus", "count", "N", "Least for the job.", is_need=True, works_on_cloud=True),
    JobOption("ram", "size", "64GB", "Least for the job.", is_need=True, works_on_cloud=True),
    JobOption("disk", "size", "500GB", "Least for the job.", is_need=True, works_on_cloud=True),
    JobOption("region", "regions", "eu", "Only hosts that say they are there.", is_need=True),
    JobOption("max_price", "usdc", "USDC", "Most for a GPU-hour.", works_on_cloud=True),
    JobOption("budget", "usdc", "USDC", "Most for all of it.", works_on_cloud=True),
    JobOption(
        "new_host_limit", "usdc", "USDC", "Most at an untried host. Default: the budget.", works_on_cloud=True
    ),
    JobOption("timeout", "duration", "8h", "Longest running time, of a job or a trial.", works_on_cloud=True),
    JobOption("stall_timeout", "duration", "10m", "Move on after this long with no output or checkpoint."),
    JobOption(
        "retries", "count", "N", "After a host's failure. Default: 3.", bounds=(0, 100), works_on_cloud=True
    ),
    JobOption(
        "nodes",
        "count",
        "N",
        "Hosts, each with --gpu, for torchrun.",
        commands=_RUN,
        bounds=(1, limits.NODES),
    ),
    JobOption("port", "count", "N", "Serve it at a local URL.", commands=_RUN, bounds=(1, 65_535)),
    JobOption(
        "ready",
        "text",
        "PATH",
        "Answers once the service is ready. Default: the port is open.",
        commands=_RUN,
    ),
    JobOption(
        "replicas", "replicas", "N|MIN-MAX", "Copies of the service. A range follows the load.", commands=_RUN
    ),
    JobOption("concurrency", "count", "N", "Requests for one replica. Default: 4.", commands=_RUN),
    JobOption("prepay", "duration", "8h", "Pay ahead, so that the agent may go offline.", commands=_RUN),
    JobOption(
        "checkpoint",
        "work_path",
        "DIR",
        "The folder of the working directory that it saves to.",
        commands=_RUN,
    ),
    JobOption("resume", "job", "JOB", "Start from that job's checkpoint.", commands=_RUN),
    JobOption(
        "fallback",
        "switch",
        "",
        "Use your own cloud, by SkyPilot, if the mesh is full or dearer.",
        commands=_RUN,
        works_on_cloud=True,
    ),
)
BY_NAME = {option.name: option for option in JOB_OPTIONS}
