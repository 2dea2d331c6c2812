"""The simulator's command."""

import importlib.util
import os
import re
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import click

from meshpeer.cli.render import HELP, facts, json_option, report, run_program, table, usdc
from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.protocol.text import counted, format_duration, printable

Json = dict[str, Any]

MOST_SEEDS = 1_000_000


@click.group(context_settings=HELP)
@click.version_option(package_name="meshpeer")
def meshsim() -> None:
    """Run the real provider and buyer under faults, on a virtual clock. Start with `meshsim list`."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the products are tiny, and threads only spin


@meshsim.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Name the scenarios that come with it. Copy one's file to write your own."""
    from meshpeer.simulations.scenario import find_scenario, shipped

    found = [
        {"name": n, "description": find_scenario(n).description, "path": str(p)} for n, p in shipped().items()
    ]
    listed = table(("SCENARIO", "WHAT HAPPENS"), [(each["name"], each["description"]) for each in found])
    report(as_json, found, lambda _: f"{listed}\n\nTheir files are in {Path(found[0]['path']).parent}.")


def _rows(summary: Json) -> list[tuple[str, str]]:
    def listed(counts: Json, show: Any = str) -> str | None:
        return ", ".join(f"{name.replace('_', ' ')}: {show(n)}" for name, n in counts.items() if n) or None

    over, median_s = summary["cost_over_best"], summary["median_start_s"]
    attempts = counted(summary["attempts"], "attempt")
    rows = [
        (
            "jobs",
            f"{summary['jobs_succeeded']} of {summary['jobs_submitted']} succeeded, in {attempts}",
        ),
        ("the others", listed(summary["other_endings"])),
        ("faults", listed(summary["faults"])),
        ("time to start", median_s and f"{median_s} s; {summary['p99_start_s']} s at the 99th percentile"),
        ("peak load", f"{summary['peak_load']:.0%}"),
        (
            "cost",
            usdc(summary["spent"]) + (f", at prices {over - 1:.1%} above the best possible" if over else ""),
        ),
        ("income a GPU-hour", listed(summary["incomes"], usdc)),
        ("losses", listed(summary["losses"], usdc)),
        ("messages", f"{summary['messages']:,}; {summary['asks_an_auction']} asks for each award"),
        ("simulated", format_duration(1000 * summary["simulated_s"])),
        ("trace", summary["trace_hash"]),
    ]
    return [(name, value) for name, value in rows if value]


def _broken(summary: Json) -> list[str]:
    lines = [
        printable(f"BROKEN {v['promise']}, at {v['at_s']} s: {v['detail']}")
        for v in summary["violations"][:10]
    ]
    return [*lines, f"Replay it: {summary['replay']}"] if lines else []


@meshsim.command()
@click.argument("scenario")
@click.option("--seed", type=int, default=1, metavar="N", help="Default: 1.")
@click.option("--providers", type=click.IntRange(1, 100_000), metavar="N", help="In place of the scenario's.")
@click.option("--jobs", type=click.IntRange(1, 1_000_000), metavar="N", help="In place of the scenario's.")
@click.option(
    "--report",
    "page",
    type=click.Path(dir_okay=False, writable=True),
    metavar="FILE.html",
    help="Write plots.",
)
@json_option
def run(
    scenario: str, seed: int, providers: int | None, jobs: int | None, page: str | None, as_json: bool
) -> int:
    """Play a scenario: one from `list`, a TOML file, or `fuzz` for the one that the seed draws.

    Exits 1 if a promise was broken.
    """
    from meshpeer.simulations.fuzz import draw
    from meshpeer.simulations.play import play
    from meshpeer.simulations.scenario import find_scenario

    if page and importlib.util.find_spec("matplotlib") is None:
        raise MeshError("A report needs matplotlib. Install meshpeer with its `report` extra.")
    if page and not Path(page).resolve().parent.is_dir():
        raise InputError(f"There is no folder {Path(page).parent} for the report.")
    chosen = (draw(seed) if scenario == "fuzz" else find_scenario(scenario)).resized(providers, jobs)
    sizes = [
        word for name, n in (("--providers", providers), ("--jobs", jobs)) if n for word in (name, str(n))
    ]
    results, command = (
        play(chosen, seed),
        shlex.join(["meshsim", "run", scenario, "--seed", str(seed), *sizes]),
    )
    summary = results.summary() | {"replay": command}
    report(
        as_json,
        summary,
        lambda _: "\n".join([facts(*_rows(summary)), "", *(_broken(summary) or ["Every promise held."])]),
    )
    if page:
        from meshpeer.simulations import report as html

        Path(page).write_text(
            html.page(scenario, chosen.description, command, _rows(summary), results), "utf-8"
        )
    return bool(results.violations)


def _seeds(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.replace(" ", "").split(","):
        if not (ends := re.fullmatch(r"(\d{1,18})(?:(?:-|\.\.)(\d{1,18}))?", part)):
            raise click.BadParameter("write 1-500, or 7, or 1-9,42.")
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        if not 0 < len(span) <= MOST_SEEDS - len(seeds):
            raise click.BadParameter(f"a range goes upwards, and {MOST_SEEDS:,} seeds is the limit.")
        seeds += span
    return seeds


def _fuzz_one(seed: int) -> Json:
    from meshpeer.simulations.fuzz import draw
    from meshpeer.simulations.play import play

    return play(draw(seed), seed).summary() | {"replay": f"meshsim run fuzz --seed {seed}"}


@meshsim.command()
@click.option("--seeds", default="1-100", callback=_seeds, metavar="1-500", help="Default: 1-100.")
@click.option(
    "--workers", type=click.IntRange(1, 256), metavar="N", help="Processes. Default: one for each core."
)
@json_option
def fuzz(seeds: list[int], workers: int | None, as_json: bool) -> int:
    """Play a small scenario drawn from each seed. Exits 1 if a promise was broken."""
    import signal
    from multiprocessing import Pool

    began, failures, submitted, succeeded = time.monotonic(), [], 0, 0
    with Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        for summary in pool.imap(_fuzz_one, seeds):
            submitted, succeeded = (
                submitted + summary["jobs_submitted"],
                succeeded + summary["jobs_succeeded"],
            )
            if summary["violations"]:
                failures.append(summary)
                print("\n".join(_broken(summary)), file=sys.stderr, flush=True)
    outcome = {
        "seeds": len(seeds),
        "jobs_submitted": submitted,
        "jobs_succeeded": succeeded,
        "failures": failures,
    }
    text = (
        f"{counted(len(seeds), 'seed')} in {time.monotonic() - began:.0f} s: {len(failures)} broke a promise."
    )
    report(as_json, outcome, lambda _: f"{text} {succeeded} of {submitted} jobs succeeded.")
    return bool(failures)


def main() -> None:
    run_program(meshsim, "meshsim")


if __name__ == "__main__":
    main()
