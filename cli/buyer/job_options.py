"""The options that `run` and `sweep` share."""

from collections.abc import Callable
from functools import partial

import click

from meshpeer.cli.buyer.completion import complete_folder, complete_gpu
from meshpeer.cli.render import json_option, options
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.money import parse_usdc
from meshpeer.protocol.text import parse_bytes, parse_duration_ms


def checked_by(
    parse: Callable[[str], object],
) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """The SDK parses it again; checking here lets the error name the option."""

    def check(context: click.Context, option: click.Parameter, value: str | None) -> object:
        try:
            if value is not None:
                parse(value)
        except InputError as error:
            raise click.BadParameter(str(error)) from None
        return value

    return check


def _variables(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(
                f"write {pair}=VALUE, or pass it from your environment with --secret {pair}."
            )
    return dict(pair.split("=", 1) for pair in pairs)


def _or_unset(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> object:
    """So that the job file's stands."""
    return values or None


usdc_option = partial(click.option, metavar="USDC", callback=checked_by(parse_usdc))
folder_option = partial(click.option, metavar="DIR", shell_complete=complete_folder)
_duration, _size = checked_by(parse_duration_ms), checked_by(parse_bytes)

job_options = options(
    click.option(
        "--file", "-f", metavar="JOB.yaml", type=click.Path(), help="A job file. Options override it."
    ),
    click.option(
        "--gpu",
        metavar="SPEC",
        shell_complete=complete_gpu,
        help="h100, h100-sxm:8, 80GB, a100-80gb:2. Default: one of any kind.",
    ),
    click.option("--image", metavar="REF", help="Container image."),
    click.option(
        "--registry-login", metavar="NAME", help="A variable that holds USER:PASSWORD for the image."
    ),
    folder_option("--dir", help="Upload as the working directory, less what is ignored."),
    click.option(
        "--input",
        "inputs",
        metavar="[PATH=]URL",
        multiple=True,
        help="The host downloads it: https://, s3:// or hf://.",
    ),
    folder_option("--out", help="Receives the outputs: $MESH_OUTPUT, or else what the job wrote."),
    click.option(
        "--outputs",
        metavar="PATTERN",
        multiple=True,
        callback=_or_unset,
        help="Paths in the working directory that are outputs.",
    ),
    click.option("--env", metavar="K=V", multiple=True, callback=_variables, help="Set a variable."),
    click.option(
        "--secret", "secrets", metavar="NAME", multiple=True, help="From your environment, or else stored."
    ),
    click.option("--vram", metavar="40GB", callback=_size, help="Least for each GPU."),
    click.option("--cuda", metavar="12.4", help="Least version that the driver supports."),
    click.option("--nvlink/--no-nvlink", default=None, help="All its GPUs must be linked."),
    click.option("--cpus", type=click.IntRange(1), metavar="N", help="Least for the job."),
    click.option("--ram", metavar="64GB", callback=_size, help="Least for the job."),
    click.option("--disk", metavar="500GB", callback=_size, help="Least for the job."),
    click.option(
        "--region",
        metavar="eu",
        multiple=True,
        callback=_or_unset,
        help="Only hosts that say they are there.",
    ),
    usdc_option("--max-price", help="Most for a GPU-hour."),
    usdc_option("--budget", help="Most for all of it."),
    usdc_option("--new-host-limit", help="Most at an untried host. Default: the budget."),
    click.option(
        "--timeout", metavar="8h", callback=_duration, help="Longest running time, of a job or a trial."
    ),
    click.option(
        "--stall-timeout",
        metavar="10m",
        callback=_duration,
        help="Move on after this long with no output or checkpoint.",
    ),
    click.option(
        "--retries", type=click.IntRange(0, 100), metavar="N", help="After a host's failure. Default: 3."
    ),
)
manner_options = options(
    click.option("--dry-run", is_flag=True, help="Show the bids and the likely cost, and run nothing."),
    click.option("--detach", is_flag=True, help="Print the id and return."),
    click.option("--quiet", "-q", is_flag=True, help="Show only the output, and failures."),
    json_option,
)
