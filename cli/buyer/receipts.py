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


def _increments(bundle: Json) -> Iterator[Json]:
    """Yield a CSV row for each receipt, with the time and the amount that the receipt adds.

    A receipt holds running totals, but a spreadsheet's column should add up.
    """
    for attempt in bundle["attempts"]:
        before = {"billed_ms": 0, "amount": 0}
        for receipt in attempt["receipts"]:
            increment = {key: receipt[key] - total for key, total in before.items()}
            voucher = receipt["voucher"]["amount"] if receipt["voucher"] else None
            yield attempt | receipt | increment | {"job": bundle["job"], "voucher": voucher}
            before = {key: receipt[key] for key in before}


@click.command()
@click.argument("job", required=False)
@book_options
def receipts(job: str | None, as_json: bool, as_csv: bool, **query: Any) -> None:
    """Show what you paid.

    With JOB, the command lists that job's receipts. Add --json to get a bundle for `meshctl verify`. Without
    JOB, it shows the totals for each job, day or month.

    \b
      meshctl receipts --by day --since 2027-01 --csv
    """
    check_formats(as_json, as_csv, query)
    if job is not None and any(query.values()):
        raise click.UsageError("--by, --since, --until and --reconcile are for all jobs. Leave JOB out.")
    with Mesh() as mesh:
        if job is None:
            if not query["by"] and not query["reconcile"]:
                query["by"] = "job"
            show_statement(mesh.books(**query), as_json, as_csv)
        elif as_csv:
            print_csv(_COLUMNS, _increments(mesh.job(job).receipts()))
        else:
            report(as_json, mesh.job(job).receipts(), _receipts_table)
