"""Options and output that `meshctl receipts` and `meshpeer earnings` share."""

import csv
import sys
from collections.abc import Iterable, Sequence

import click

from meshpeer.cli.render import facts, json_option, options, report, table, usdc
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.text import counted, format_duration, printable, short_id
from meshpeer.sdk.jobs import Json

_MONEY_COLUMNS = {"amount", "price", "voucher", "booked", "signed", "balance", "claimed", "unclaimed"}
_TOTAL_COLUMNS = ["leases", "billed_ms", "amount"]
_CHANNEL_COLUMNS = [
    "id",
    "peer",
    "state",
    "booked",
    "signed",
    "balance",
    "claimed",
    "unclaimed",
    "differences",
]


book_options = options(
    click.option("--by", type=click.Choice(["job", "day", "month"], False), help="Group the lines by this."),
    click.option("--since", metavar="DATE", help="Start on this day or month: 2027-01-31, or 2027-01."),
    click.option("--until", metavar="DATE", help="End with this day or month. Days are in UTC."),
    click.option(
        "--reconcile", is_flag=True, help="Compare the books with the chain. Exit 1 if they differ."
    ),
    click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with amounts in USDC."),
    json_option,
)


def check_formats(as_json: bool, as_csv: bool, query: Json) -> None:
    """Refuse a combination of `book_options` that cannot be printed."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    lists_lines = query["by"] or query["since"] or query["until"]
    if as_csv and lists_lines and query["reconcile"]:
        raise click.UsageError("A CSV file holds one table. Export --reconcile by itself.")


def _csv_cell(column: str, value: object) -> object:
    if isinstance(value, int):
        return format_usdc(value) if column in _MONEY_COLUMNS else value
    text = printable("; ".join(value) if isinstance(value, list) else str(value or ""))
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"  # Without the quote, a spreadsheet would run the text as a formula.
    return text


def print_csv(columns: Sequence[str], rows: Iterable[Json]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(f"{column}_usdc" if column in _MONEY_COLUMNS else column for column in columns)
    writer.writerows([_csv_cell(column, row[column]) for column in columns] for row in rows)


def _lines_text(statement: Json) -> str:
    if not statement["lines"]:
        return "Nothing was charged."
    by = statement["by"]

    def row(line: Json) -> tuple[object, ...]:
        if by == "job":
            details = [line["first_day"], " ".join(map(short_id, line["peers"]))]
        else:
            details = [line["leases"]]
        return line[by], *details, format_duration(line["billed_ms"]), usdc(line["amount"])

    detail_header = ["DAY", "WITH"] if by == "job" else ["LEASES"]
    header = [by.upper(), *detail_header, "BILLED", "AMOUNT"]
    blanks = [""] * (len(header) - 2)
    total_row = ["total", *blanks, usdc(statement["total"])]
    return table(header, [*map(row, statement["lines"]), total_row])


def _reconciliation_text(reconciliation: Json) -> str:
    totals = facts(
        ("in the books", usdc(reconciliation["booked"])),
        (
            "paid with no receipt here",
            usdc(reconciliation["unbooked"]) if reconciliation["unbooked"] else None,
        ),
        ("claimed on the chain", usdc(reconciliation["claimed"])),
        ("not yet claimed", usdc(reconciliation["unclaimed"])),
        ("paid outright", usdc(reconciliation["paid_outright"]) if reconciliation["paid_outright"] else None),
    )
    differences = [
        f"{c['id'][:14]}: {difference}" for c in reconciliation["channels"] for difference in c["differences"]
    ]
    agreed = f"The books agree with the chain, on {counted(len(reconciliation['channels']), 'channel')}."
    return "\n".join([totals, "", *(differences or [agreed])])


def show_statement(statement: Json, as_json: bool, as_csv: bool, head: str | None = None) -> None:
    """Print a statement of the books. Then raise MeshError if it differs from the chain."""
    by = statement["by"]
    reconciliation = statement["reconciliation"]
    if as_csv and reconciliation:
        print_csv(_CHANNEL_COLUMNS, reconciliation["channels"])
    elif as_csv:
        job_columns = ["first_day", "last_day", "peers"] if by == "job" else []
        print_csv([by, *job_columns, *_TOTAL_COLUMNS], statement["lines"])
    else:
        parts = [head] if head else []
        if by:
            parts.append(_lines_text(statement))
        if reconciliation:
            parts.append(_reconciliation_text(reconciliation))
        report(as_json, statement, lambda _: "\n\n".join(parts))
    if reconciliation and not reconciliation["agrees"]:
        differing = [channel for channel in reconciliation["channels"] if channel["differences"]]
        raise MeshError(f"The books differ from the chain on {counted(len(differing), 'channel')}.")
