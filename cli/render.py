"""Text for the terminal, and the one function that turns errors into it."""

import gc
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

import click

from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.text import printable, short_id

F = TypeVar("F", bound=Callable[..., Any])

USAGE, MESH_FAILED, INTERRUPTED, PIPE_CLOSED = 2, 125, 130, 141
RUNS_JOBS = "run", "wait", "sweep", "exec"
HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")


def options(*each: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: reduce(lambda made, option: option(made), reversed(each), command)


def report(as_json: bool, value: Any, render: Callable[[Any], str]) -> None:
    print(json.dumps(value, indent=2) if as_json else render(value), flush=True)


def note(message: str) -> None:
    print(f"meshctl: {printable(message)}", file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def facts(*rows: tuple[str, object]) -> str:
    return table((), [row for row in rows if row[1] is not None])


def figure(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else "" if value is None else str(value)


def usdc(units: int) -> str:
    return f"{format_usdc(units)} USDC"


def cost_text(job: dict[str, Any]) -> str:
    return (
        f"about {format_usdc(job['outside']['estimated_cost'])} USD" if job["outside"] else usdc(job["cost"])
    )


def local_time(ms: int | None) -> str | None:
    return None if ms is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(ms / 1000))


def gpu_name(offer: dict[str, Any]) -> str:
    return f"{offer['gpu_model']}{' (simulated)' if offer['simulated'] else ''}"


def gpus_text(offer: dict[str, Any]) -> str:
    return f"{offer['gpu_count']} x {gpu_name(offer)}"


def _record(seen: dict[str, Any]) -> str:
    counts = (
        f"{seen['finished']} finished, {seen['failed']} failed"
        if seen["finished"] or seen["failed"]
        else "new"
    )
    return f"{seen['reliability']:.0%} ({counts})"


def offers_table(offers: list[dict[str, Any]]) -> str:
    known = all("reputation" in offer for offer in offers)
    rows = [
        (
            short_id(o["provider"]),
            gpu_name(o),
            o["gpu_count"],
            f"{o['vram_bytes'] / 2**30:.0f} GiB" if o["vram_bytes"] else "",
            usdc(o["price"]),
            *([_record(o["reputation"])] if known else []),
        )
        for o in offers
    ]
    return table(("HOST", "GPU", "COUNT", "VRAM", "PRICE/GPU-HOUR", *["YOUR RECORD OF IT"] * known), rows)


def run_program(group: click.Group, name: str) -> None:
    """An error is a line or two on stderr, never a traceback."""

    def fail(message: object, code: int) -> int:
        print(f"{name}: {printable(str(message))}", file=sys.stderr)
        return code

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for what the locale cannot show
    try:
        code = group.main(prog_name=name, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        print(error.format_message())
        code = USAGE
    except click.UsageError as error:
        code = fail(error.format_message(), USAGE)
        print(f"See `{error.ctx.command_path if error.ctx else name} --help`.", file=sys.stderr)
    except click.Abort:
        code = INTERRUPTED
    except InputError as error:
        code = fail(error, USAGE)
    except MeshError as error:
        code = fail(error, MESH_FAILED if name == "meshctl" and sys.argv[1] in RUNS_JOBS else 1)
    except OSError as error:
        code = fail(f"{error.filename or 'Error'}: {error.strerror or error}.", 1)
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(PIPE_CLOSED)
    gc.freeze()  # or the interpreter would walk every object on its way out
    sys.exit(code or 0)


def receipt_chain(counts: dict[str, int]) -> str | None:
    return ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in counts.items() if count) or None
