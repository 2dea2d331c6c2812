"""The provider's command."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from meshpeer.cli.daemon import run_node, start_logging
from meshpeer.cli.networks import describe_network, network_options
from meshpeer.cli.render import HELP, facts, gpu_name, json_option, report, run_program, table, usdc
from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.protocol.text import counted, format_duration
from meshpeer.sdk.client import Client, NotRunning
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json

if TYPE_CHECKING:
    from meshpeer.peer.settings import ProviderSettings


@click.group(context_settings=HELP)
@click.version_option(package_name="meshpeer")
def meshpeer() -> None:
    """Sell this machine's GPUs on a mesh. Start with `meshpeer init`."""


def _settings(home: Home) -> "ProviderSettings":
    from meshpeer.peer.settings import ProviderSettings, load

    if not home.provider_file.exists():
        raise MeshError(f"There is no {home.provider_file}. Make one with `meshpeer init`.")
    return load(ProviderSettings, home.provider_file)


@meshpeer.command()
@click.argument("network")
@network_options
@click.option("--price", metavar="USDC", help="For a GPU-hour. Needed with --rpc; otherwise 0.")
@click.option("--payout", "payout_address", metavar="ADDRESS", help="Receives the earnings.")
@click.option("--allow", metavar="BUYER_ID", multiple=True, help="Whose jobs may run here, unconfined.")
@click.option("--listen", metavar="MULTIADDR", multiple=True, help="Default: /ip4/0.0.0.0/tcp/4801.")
@click.option("--simulate", metavar="SPEC", help="Pretend to have these GPUs (devnet only).")
@click.option("--force", is_flag=True, help="Replace the config. Keys and the ledger are kept.")
@json_option
def init(
    network: str, peers: tuple[str, ...], rpc: str | None, force: bool, as_json: bool, **given: Any
) -> None:
    """Write the config and make this host's keys.

    \b
      meshpeer init my-lab --allow 12D3KooW...
    """
    from meshpeer.ledger.eip712 import checksummed
    from meshpeer.peer.node import find_gpus, keys_of
    from meshpeer.peer.settings import ProviderSettings, check, save
    from meshpeer.simulations.dev_chain import DevChain

    home = Home()
    if home.provider_file.exists() and not force:
        raise InputError(f"{home.provider_file} exists. Edit it, or replace it with --force.")
    if rpc and not given["price"]:
        raise InputError("A network with a chain needs a price. Give one, as in --price 2.50.")
    fields = {"price": "0"} | {key: value for key, value in given.items() if value}
    settings = check(ProviderSettings, fields | {"network": describe_network(network, peers, rpc)})
    gpus = find_gpus(settings.simulate).devices
    keys = keys_of(home.path, settings.network, "provider")
    if rpc:
        DevChain(rpc).give_gas(keys.authorizer.address)
    save(settings, home.provider_file)
    made = {
        "config": str(home.provider_file),
        "id": keys.identity.id,
        "gas_address": checksummed(keys.authorizer.address) if rpc else None,
        "gpus": len(gpus),
        "simulated": bool(settings.simulate),
    }
    found = counted(len(gpus), "simulated GPU" if settings.simulate else "GPU")
    unlisted = "" if settings.allow else "Add your buyers' ids to `allow` there, or no job can run.\n"
    text = f"Wrote {home.provider_file}, for {found}.\n{unlisted}Start selling with `meshpeer run`."
    report(as_json, made, lambda _: text)


@meshpeer.command()
def run() -> None:
    """Sell GPUs until SIGTERM or Ctrl-C."""
    from meshpeer.peer.node import run_provider

    home = Home()
    settings = _settings(home)
    if home.lock("provider") is None:
        raise MeshError(f"A provider is already running in {home.path}. See `meshpeer status`.")
    start_logging()
    run_node(lambda: run_provider(home.path, settings, home.socket("provider")))


def _status_text(status: Json) -> str:
    head = facts(
        ("network", status["network"]),
        *(("address", addr) for addr in status["addrs"]),
        ("price", f"{usdc(status['price'])} a GPU-hour"),
        ("allowed buyers", status["allowed_buyers"]),
        ("providers known", status["providers_known"]),
        (
            "answers",
            ", ".join(f"{n} {kind.replace('_', ' ')}" for kind, n in status["answers"].items()) or None,
        ),
        ("problem", status["problem"]),
    )
    rows = [(gpu["handle"], gpu_name(gpu), gpu["lease"] or "free") for gpu in status["gpus"]]
    return f"{head}\n\n{table(('GPU', 'MODEL', 'LEASE'), rows)}"


@meshpeer.command()
@json_option
def status(as_json: bool) -> int:
    """Show addresses, GPUs and leases. Exits 1 if the provider is not running."""
    try:
        report(as_json, Client(Home().socket("provider")).call("GET", "/v1/status"), _status_text)
    except NotRunning:
        report(as_json, {"running": False}, lambda _: "The provider is not running. Start it: meshpeer run")
        return 1
    return 0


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
        settings = _settings(home)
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


@meshpeer.command()
@json_option
def earnings(as_json: bool) -> None:
    """Show what was earned, claimed and not yet claimed."""
    report(as_json, _earnings(claim=False), _earnings_text)


@meshpeer.command()
@json_option
def claim(as_json: bool) -> None:
    """Cash every voucher now, to the payout address."""
    report(
        as_json, _earnings(claim=True), lambda e: f"Claimed {usdc(e['claimed_now'])}.\n\n{_earnings_text(e)}"
    )


def main() -> None:
    run_program(meshpeer, "meshpeer")


if __name__ == "__main__":
    main()
