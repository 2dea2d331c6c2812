"""The books, as `meshctl receipts` and `meshpeer earnings` both show them."""

import csv
import sys
from collections.abc import Iterable, Sequence

import click

from meshpeer.cli.render import facts, json_option, options, report, table, usdc
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.text import counted, format_duration, printable, short_id
from meshpeer.sdk.jobs import Json

_MONEY = {"amount", "price", "voucher", "booked", "signed", "balance", "claimed", "unclaimed"}
_PERIOD = ["leases", "billed_ms", "amount"]
_CHANNEL = ["id", "peer", "state", "booked", "signed", "balance", "claimed", "unclaimed", "differences"]


book_options = options(
    click.option("--by", type=click.Choice(["job", "day", "month"], False), help="One line for each."),
    click.option("--since", metavar="DATE", help="The first: 2027-01-31, or 2027-01."),
    click.option("--until", metavar="DATE", help="The last day, or month. Days are UTC."),
    click.option("--reconcile", is_flag=True, help="Compare with the chain. Exits 1 if they differ."),
    click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with amounts in USDC."),
    json_option,
)


def check_formats(as_json: bool, as_csv: bool, lines_and_channels: object = False) -> None:
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    if as_csv and lines_and_channels:
        raise click.UsageError("A CSV file holds one table. Export --reconcile by itself.")


def _cell(column: str, value: object) -> object:
    if isinstance(value, int):
        return format_usdc(value) if column in _MONEY else value
    text = printable("; ".join(value) if isinstance(value, list) else str(value or ""))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # or it would be a formula


def print_csv(columns: Sequence[str], rows: Iterable[Json]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(f"{column}_usdc" if column in _MONEY else column for column in columns)
    writer.writerows([_cell(column, row[column]) for column in columns] for row in rows)


def _lines_text(statement: Json) -> str:
    by = statement["by"]

    def row(line: Json) -> tuple[object, ...]:
        more = (
            (line["first_day"], " ".join(map(short_id, line["peers"]))) if by == "job" else (line["leases"],)
        )
        return line[by], *more, format_duration(line["billed_ms"]), usdc(line["amount"])

    header = by.upper(), *(("DAY", "WITH") if by == "job" else ("LEASES",)), "BILLED", "AMOUNT"
    total = "total", *[""] * (len(header) - 2), usdc(statement["total"])
    return (
        table(header, [*map(row, statement["lines"]), total])
        if statement["lines"]
        else "Nothing was charged."
    )


def _reconciliation_text(found: Json) -> str:
    totals = facts(
        ("in the books", usdc(found["booked"])),
        ("paid with no receipt here", usdc(found["unbooked"]) if found["unbooked"] else None),
        ("claimed on the chain", usdc(found["claimed"])),
        ("not yet claimed", usdc(found["unclaimed"])),
        ("paid outright", usdc(found["paid_outright"]) if found["paid_outright"] else None),
    )
    differences = [
        f"{c['id'][:14]}: {difference}" for c in found["channels"] for difference in c["differences"]
    ]
    agreed = f"The books agree with the chain, on {counted(len(found['channels']), 'channel')}."
    return "\n".join([totals, "", *(differences or [agreed])])


def show_statement(statement: Json, as_json: bool, as_csv: bool, head: str | None = None) -> None:
    by, checked = statement["by"], statement["reconciliation"]
    if as_csv and checked:
        print_csv(_CHANNEL, checked["channels"])
    elif as_csv:
        print_csv(
            [by, *(["first_day", "last_day", "peers"] if by == "job" else []), *_PERIOD], statement["lines"]
        )
    else:
        parts = head, by and _lines_text(statement), checked and _reconciliation_text(checked)
        report(as_json, statement, lambda _: "\n\n".join(filter(None, parts)))
    if checked and not checked["agrees"]:
        differing = sum(bool(channel["differences"]) for channel in checked["channels"])
        raise MeshError(f"The books differ from the chain on {counted(differing, 'channel')}.")
