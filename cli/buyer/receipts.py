"""meshctl receipts."""

from collections.abc import Iterator
from typing import Any

import click

from meshpeer.cli.books import book_options, check_formats, print_csv, show_statement
from meshpeer.cli.render import gpus_text, report, table, usdc
from meshpeer.protocol.text import format_duration, short_id
from meshpeer.sdk import Mesh
from meshpeer.sdk.jobs import Json

_COLUMNS = [
    "job",
    "lease",
    "provider",
    "gpu_model",
    "gpu_count",
    "price",
    "channel",
    "sequence",
    "billed_ms",
    "amount",
    "voucher",
]


def _receipts_table(bundle: Json) -> str:
    rows = [
        (
            short_id(attempt["provider"]),
            gpus_text(attempt),
            receipt["sequence"],
            format_duration(receipt["billed_ms"]),
            usdc(receipt["amount"]),
            usdc(receipt["voucher"]["amount"]) if receipt["voucher"] else "free",
        )
        for attempt in bundle["attempts"]
        for receipt in attempt["receipts"]
    ]
    return table(("HOST", "GPUS", "RECEIPT", "BILLED", "AMOUNT", "VOUCHER"), rows) if rows else "No receipts."


def _steps(bundle: Json) -> Iterator[Json]:
    """A receipt holds running totals. A spreadsheet's column should add up, so these are the steps."""
    for attempt in bundle["attempts"]:
        before = {"billed_ms": 0, "amount": 0}
        for receipt in attempt["receipts"]:
            step = {key: receipt[key] - total for key, total in before.items()}
            voucher = receipt["voucher"] and receipt["voucher"]["amount"]
            yield attempt | receipt | step | {"job": bundle["job"], "voucher": voucher}
            before = {key: receipt[key] for key in before}


@click.command()
@click.argument("job", required=False)
@book_options
def receipts(job: str | None, as_json: bool, as_csv: bool, **asked: Any) -> None:
    """Show what was paid: for one job, or by job or period.

    With JOB and --json it prints a bundle for `verify`.

    \b
      meshctl receipts --by day --since 2027-01 --csv
    """
    listing = asked["by"] or asked["since"] or asked["until"]
    check_formats(as_json, as_csv, listing and asked["reconcile"])
    if job is not None and any(asked.values()):
        raise click.UsageError("--by, --since, --until and --reconcile are for all jobs. Leave JOB out.")
    with Mesh() as mesh:
        if job is None:
            asked["by"] = asked["by"] or (None if asked["reconcile"] else "job")
            show_statement(mesh.books(**asked), as_json, as_csv)
        elif as_csv:
            print_csv(_COLUMNS, _steps(mesh.job(job).receipts()))
        else:
            report(as_json, mesh.job(job).receipts(), _receipts_table)
