"""The commands about a buyer's money."""

from typing import BinaryIO

import click

from meshpeer.cli.render import facts, gpu_name, json_option, report, table, usdc
from meshpeer.protocol.text import counted, format_duration, short_id
from meshpeer.sdk import Mesh, MeshError
from meshpeer.sdk.jobs import Json


@click.command()
@json_option
def wallet(as_json: bool) -> None:
    """Show your address and where your money is."""

    def render(found: Json) -> str:
        amounts = ((key.replace("_", " "), usdc(found[key])) for key in ("balance", "in_channels", "spent"))
        return facts(("address", found["address"]), *amounts)

    with Mesh() as mesh:
        report(as_json, mesh.wallet(), render)


def _channels_table(found: list[Json]) -> str:
    rows = [
        (
            c["id"][:14],
            short_id(c["peer"]),
            c["state"],
            *(usdc(c[key]) for key in ("free", "signed", "claimed")),
        )
        for c in found
    ]
    return table(("CHANNEL", "HOST", "STATE", "FREE", "SPENT", "CLAIMED"), rows) if rows else "No channels."


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def channels(context: click.Context, as_json: bool) -> None:
    """List your payment channels, or close them."""
    if context.invoked_subcommand is None:
        with Mesh() as mesh:
            report(as_json, mesh.channels(), _channels_table)


@channels.command()
@click.argument("channel", required=False)
@click.option("--all", "everything", is_flag=True, help="Every channel that is not closed.")
@json_option
def close(channel: str | None, everything: bool, as_json: bool) -> None:
    """Let the provider claim its due, and take back the rest."""
    if everything == bool(channel):
        raise click.UsageError("Name a channel, or give --all.")
    with Mesh() as mesh:
        closings = mesh.close_channels(channel)
    lines = [f"{c['id'][:14]} closed, {usdc(c['refunded'])} refunded" for c in closings if not c["error"]]
    report(as_json, closings, lambda _: "\n".join(lines) or "No channel was closed.")
    if failed := [closing for closing in closings if closing["error"]]:
        causes = (f"{closing['id'][:14]}: {closing['error'].rstrip('.')}" for closing in failed[:5])
        raise MeshError(f"{counted(len(failed), 'channel')} not closed. {'; '.join(causes)}")


def _receipts_table(bundle: Json) -> str:
    rows = [
        (
            short_id(attempt["provider"]),
            f"{attempt['gpu_count']} x {gpu_name(attempt)}",
            receipt["sequence"],
            format_duration(receipt["billed_ms"]),
            usdc(receipt["amount"]),
            usdc(receipt["voucher"]["amount"]) if receipt["voucher"] else "free",
        )
        for attempt in bundle["attempts"]
        for receipt in attempt["receipts"]
    ]
    return table(("HOST", "GPUS", "RECEIPT", "BILLED", "AMOUNT", "VOUCHER"), rows) if rows else "No receipts."


@click.command()
@click.argument("job")
@json_option
def receipts(job: str, as_json: bool) -> None:
    """Show a job's receipts. With --json, as a bundle for `verify`."""
    with Mesh() as mesh:
        report(as_json, mesh.job(job).receipts(), _receipts_table)


def verdict(bundle: Json) -> str:
    signed = sum(len(attempt["receipts"]) for attempt in bundle["attempts"])
    simulated = ", on simulated GPUs" if any(attempt["simulated"] for attempt in bundle["attempts"]) else ""
    return (
        f"Sound: job {bundle['job']} cost {usdc(bundle['cost'])}{simulated}, "
        f"by {counted(signed, 'receipt')} that host and buyer both signed."
    )


@click.command()
@click.argument("file", type=click.File("rb"))
@json_option
def verify(file: BinaryIO, as_json: bool) -> None:
    """Check a bundle of receipts, offline. Exits 0 only if it is sound."""
    from meshpeer.ledger.bundle import MAX_BYTES, check_bundle

    try:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise MeshError("it is over 1 GiB")
        bundle = check_bundle(data)
    except MeshError as error:
        if as_json:
            report(True, {"sound": False, "reason": str(error)}, str)
        raise MeshError(f"{file.name} is NOT sound: {error}.") from None
    summary = {"sound": True} | {key: bundle[key] for key in ("network", "job", "buyer", "cost")}
    report(as_json, summary, lambda _: verdict(bundle))
