"""The commands about a provider's money."""

from contextlib import closing

import click

from meshpeer.cli.host_setup import provider_settings
from meshpeer.cli.render import facts, json_option, report, usdc
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.text import format_duration
from meshpeer.sdk.client import Client, NotRunning
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json


def _earnings(*, claim: bool) -> Json:
    """From the running provider, which owns the ledger and the key; or else by ourselves."""
    home = Home()
    try:
        return dict(
            Client(home.socket("provider")).call(
                *(("POST", "/v1/claim") if claim else ("GET", "/v1/earnings"))
            )
        )
    except NotRunning:
        settings = provider_settings(home)
    import trio

    from meshpeer.ledger.store import Ledger
    from meshpeer.peer import node
    from meshpeer.peer.provider import earnings

    if claim and home.lock("provider") is None:
        raise MeshError("The provider is starting or stopping. Try again in a moment.")
    network = settings.network
    keys = node.keys_of(home.path, network, "provider")
    with closing(node.open_database(home.path, network, "provider")) as db:
        ledger = Ledger(db, network.mesh)
        till = node.open_till(settings, keys, ledger, node.open_chain(network, keys))
        return trio.run(lambda: earnings.report(ledger, till, claim=claim)).model_dump()


def _earnings_text(earned: Json) -> str:
    return facts(
        *((key, usdc(earned[key])) for key in ("earned", "claimed", "unclaimed")),
        ("leases", f"{earned['leases']}, for {format_duration(earned['billed_ms'])}"),
        ("paid out to", earned["payout_address"]),
    )


@click.command()
@json_option
def earnings(as_json: bool) -> None:
    """Show what was earned, claimed and not yet claimed."""
    report(as_json, _earnings(claim=False), _earnings_text)


@click.command()
@json_option
def claim(as_json: bool) -> None:
    """Cash every voucher now, to the payout address."""
    report(
        as_json, _earnings(claim=True), lambda e: f"Claimed {usdc(e['claimed_now'])}.\n\n{_earnings_text(e)}"
    )
