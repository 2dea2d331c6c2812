"""meshctl channels."""

import threading
from contextlib import suppress

import click

from meshpeer.cli.render import json_option, local_time, note, report, table, usdc
from meshpeer.protocol.text import counted, printable, short_id
from meshpeer.sdk import Mesh, MeshError
from meshpeer.sdk.jobs import Json

PROGRESS_EVERY_S = 5


def _withdrawal_text(channel: Json) -> str:
    return (
        f"{channel['id'][:14]} is withdrawing {usdc(channel['free'])} without its host. "
        f"The agent finishes that by itself after {local_time(1000 * channel['back_at_s'])}."
    )


def _channels_text(channels: list[Json]) -> str:
    if not channels:
        return "No channels."
    rows = [
        (
            c["id"][:14],
            short_id(c["peer"]) or "?",
            c["kind"],
            c["state"],
            *(usdc(c[key]) for key in ("free", "spent", "claimed")),
        )
        for c in channels
    ]
    notes = [_withdrawal_text(c) for c in channels if c["back_at_s"]]
    notes += [f"{c['id'][:14]} is not closed: {printable(c['error'])}" for c in channels if c["error"]]
    if any(c["stale"] for c in channels):
        notes.append("The chain does not answer, so this is as last seen.")
    listing = table(("CHANNEL", "HOST", "KIND", "STATE", "FREE", "SPENT", "CLAIMED"), rows)
    return "\n".join([listing, "", *notes]) if notes else listing


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def channels(context: click.Context, as_json: bool) -> None:
    """List your deposits with hosts, or take them back.

    \b
      meshctl channels
      meshctl channels close --all
    """
    if context.invoked_subcommand is None:
        with Mesh() as mesh:
            report(as_json, mesh.channels(), _channels_text)


def _closing_text(closing: Json) -> str:
    if closing["back_at_s"]:
        return _withdrawal_text(closing)
    text = f"{closing['id'][:14]} {closing['state']}, {usdc(closing['refunded'])} refunded"
    if closing["state"] != "closed":
        text += ". It closes once a deposit that may still arrive has landed or lapsed"
    return text


def _show_closings(closings: list[Json], as_json: bool, if_none: str) -> None:
    lines = [_closing_text(closing) for closing in closings if not closing["error"]]
    if not lines:
        lines = ["No channel was closed." if closings else if_none]
    report(as_json, closings, lambda _: "\n".join(lines))
    if failed := [closing for closing in closings if closing["error"]]:
        causes = (f"{closing['id'][:14]}: {closing['error'].rstrip('.')}" for closing in failed[:3])
        raise MeshError(f"{counted(len(failed), 'channel')} not closed. {'; '.join(causes)}.")


@channels.command()
@click.argument("channel", required=False)
@click.option("--all", "everything", is_flag=True, help="Close every channel that is still open.")
@json_option
def close(channel: str | None, everything: bool, as_json: bool) -> None:
    """Close a channel, and take back its unspent money.

    The host refunds the money. If the host is gone, the agent withdraws it without the host, after the
    channel's withdrawal delay.

    \b
      meshctl channels close --all
    """
    if (channel and everything) or (not channel and not everything):
        raise click.UsageError("Name a channel, or give --all.")
    with Mesh() as mesh:
        _show_closings(mesh.close_channels(channel), as_json, "No channel is open.")


@channels.command()
@click.option(
    "--days",
    type=click.IntRange(1, 36_500),
    default=90,
    metavar="N",
    help="Search this many days back. Default: 90.",
)
@json_option
def recover(days: int, as_json: bool) -> None:
    """Find the wallet's deposits on the chain, and withdraw them.

    Use this after you have lost the disk that held the agent's data. If the search is cut off, run it
    again, and it goes on from where it was.

    \b
      meshctl channels recover --days 180
    """
    with Mesh() as mesh:
        mesh.agent()
        done = threading.Event()
        threading.Thread(target=_show_search, args=(mesh, days, done), daemon=True).start()
        try:
            closings = mesh.recover_channels(days)
        finally:
            done.set()
    _show_closings(closings, as_json, f"No lost channel was opened in {counted(days, 'day')}.")


def _show_search(mesh: Mesh, days: int, done: threading.Event) -> None:
    shown = None
    while not done.wait(PROGRESS_EVERY_S):
        with suppress(MeshError):  # the search itself reports it
            searched = f"searched {mesh.recovery_progress():.1f} of {counted(days, 'day')}"
            if searched != shown:
                note(searched)
                shown = searched
