"""meshctl sweep."""

from typing import Any

import click

from meshpeer.cli.buyer.job_options import job_options, mode_options
from meshpeer.cli.buyer.quote import show_quote
from meshpeer.cli.buyer.run import follow_to_end, leave, summary
from meshpeer.cli.render import figure, note, report, table
from meshpeer.protocol.text import text_of
from meshpeer.sdk import Mesh
from meshpeer.sdk.jobs import Json

ROWS, COLUMNS, CELL_CHARS = 200, 8, 40


def trials_table(sweep: Json) -> str:
    trials = sweep["trials"]
    params = list(trials[0]["params"])[:COLUMNS]
    metrics = list({name: None for trial in trials for name in trial["metrics"]})[:COLUMNS]
    shown = sorted(
        sorted(trials, key=lambda trial: trial["state"] != "failed")[:ROWS], key=lambda trial: trial["trial"]
    )
    rows = [
        (
            trial["trial"],
            *(text_of(trial["params"][name])[:CELL_CHARS] for name in params),
            "missing" if trial["state"] == "cancelled" else trial["state"],
            *(f"{figure(trial['metrics'].get(name)):.{CELL_CHARS}}" for name in metrics),
            trial["reason"] or "",
        )
        for trial in shown
    ]
    more = f"\nand {len(trials) - ROWS:,} more, in --json and in results.csv" if len(trials) > ROWS else ""
    return table(("TRIAL", *params, "STATE", *metrics, ""), rows) + more


@click.command()
@click.argument("params", type=click.Path())
@job_options("sweep")
@mode_options
@click.argument("command", nargs=-1)
def sweep(
    params: str,
    command: tuple[str, ...],
    dry_run: bool,
    detach: bool,
    quiet: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Run a command for each row of a CSV, JSON Lines or YAML grid, on one budget.

    Each {column} becomes that row's value. Run it again, and only what is missing or failed is done.
    Exits 1 if a trial failed, and 125 where the mesh could not run them all.

    \b
      meshctl sweep grid.csv --dir . --out results --budget 20 -- python train.py --lr {lr}
      meshctl sweep grid.yaml -f job.yaml --parallel 32
    """
    with Mesh() as mesh:
        if dry_run:
            return show_quote(mesh.quote(command, params, **given), as_json)
        if detach:
            return leave(mesh.submit_sweep(command, params, **given), quiet=quiet, as_json=as_json)
        result, code = follow_to_end(
            mesh.attach_sweep(command, params, **given), quiet=quiet, as_json=as_json
        )
        report(as_json, ended := mesh.sweep(result.id).table(), trials_table)
    if not (quiet and code == 0):
        note(summary(result))
    if failed := [trial["trial"] for trial in ended["trials"] if trial["state"] == "failed"]:
        note(f"to see why: meshctl logs {result.id} --trial {failed[0]}")
    return code
