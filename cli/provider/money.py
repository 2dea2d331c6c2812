"""The commands about a provider's money."""

from contextlib import closing
from typing import Any
from urllib.parse import parse_qsl

import click

from meshpeer.cli.books import book_options, check_formats, show_statement
from meshpeer.cli.provider.connection import provider_client
from meshpeer.cli.provider.setup import provider_settings
from meshpeer.cli.render import facts, json_option, report, usdc
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.text import format_duration
from meshpeer.sdk.client import NotRunning
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json
from meshpeer.sdk.options import question


def _earnings(query: str = "", *, claim: bool = False) -> Json:
    """Return the earnings report, and with `claim`, claim the vouchers first.

    A running provider owns the ledger and the key, so ask it. Open the ledger only if it is not running.
    """
    home = Home()
    try:
        client = provider_client()
        if claim:
            return dict(client.call("POST", "/v1/claim"))
        return dict(client.call("GET", f"/v1/earnings?{query}"))
    except NotRunning:
        settings = provider_settings(home)
    import trio

    from meshpeer.ledger.store import Ledger
    from meshpeer.peer.node import adapters
    from meshpeer.peer.payments_report import Question
    from meshpeer.peer.provider.payments import earnings

    request = Question.model_validate(dict(parse_qsl(query)))
    if (claim or request.reconcile) and home.lock("provider") is None:
        raise MeshError("The provider is starting or stopping. Try again in a moment.")
    network = settings.network
    keys = adapters.keys_of(home.path, network, "provider")
    with closing(adapters.open_database(home.path, network, "provider")) as db:
        ledger = Ledger(db, network.mesh)
        channels = adapters.open_provider_channels(settings, keys, ledger, db, settings.policy)
        return trio.run(lambda: earnings.report(ledger, channels, request, claim=claim)).model_dump()


def _earnings_text(earned: Json) -> str:
    return facts(
        *((key, usdc(earned[key])) for key in ("earned", "claimed", "unclaimed")),
        ("leases", f"{earned['leases']}, for {format_duration(earned['billed_ms'])}"),
        ("payout address", earned["payout_address"]),
        ("not paid out", usdc(earned["awaiting_payout"]) if earned["awaiting_payout"] else None),
        ("problem", earned["payout_problem"]),
    )


@click.command()
@book_options
def earnings(as_json: bool, as_csv: bool, **query: Any) -> None:
    """Show what this host has earned.

    The command shows the total, or the amount for each job, day or month.

    \b
      meshpeer earnings --by month --csv
    """
    check_formats(as_json, as_csv, query)
    if as_csv and not query["reconcile"]:
        query["by"] = query["by"] or "job"
    earned = _earnings(question(**query))
    totals = None if any(query.values()) else _earnings_text(earned)
    show_statement(earned, as_json, as_csv, totals)


@click.command()
@json_option
def claim(as_json: bool) -> None:
    """Claim every voucher now.

    The money goes to the payout address.
    """
    earned = _earnings(claim=True)
    report(as_json, earned, lambda _: f"Claimed {usdc(earned['claimed_now'])}.\n\n{_earnings_text(earned)}")
