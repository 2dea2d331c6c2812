"""The commands that run a provider and look at it."""

from contextlib import suppress

import click

from meshpeer.cli.daemon import run_node, start_logging
from meshpeer.cli.provider.setup import provider_settings
from meshpeer.cli.render import facts, gpu_name, json_option, receipt_chain, report, table, usdc
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.money import format_eth, parse_usdc
from meshpeer.protocol.text import counted, format_bytes, printable, short_id
from meshpeer.sdk.client import Client, NotRunning
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json


@click.command()
@click.option("--relay", is_flag=True, help="Also relay for hosts behind NAT.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="Default: the config's, or text.")
def run(relay: bool, log_format: str | None) -> None:
    """Sell GPUs until SIGTERM or Ctrl-C."""
    from meshpeer.peer.config.settings import RelaySettings
    from meshpeer.peer.node.provider_main import run_provider

    home = Home()
    settings = provider_settings(home)
    if relay and not settings.relay:
        settings = settings.model_copy(update={"relay": RelaySettings()})
    if home.lock("provider") is None:
        raise MeshError(f"A provider is already running in {home.path}. See `meshpeer status`.")
    start_logging(log_format or settings.log_format)
    run_node(lambda: run_provider(home.path, settings, home.socket("provider"), home.drain_flag.exists()))


def _gpu_row(gpu: Json) -> tuple[object, ...]:
    reading = gpu["telemetry"]

    def shown(key: str, unit: str, scale: int = 1) -> str:
        return "?" if reading[key] is None else f"{reading[key] / scale:.0f}{unit}"

    state = gpu["fault"] or (
        f"lease {gpu['lease'][:8]}" if gpu["lease"] else "in other use" if gpu["occupied"] else "free"
    )
    readings = shown("busy_percent", "%"), shown("memory_bytes", " GiB", 2**30), shown("temperature_c", " C")
    return (
        gpu["handle"][:12],
        gpu_name(gpu),
        usdc(gpu["price"]),
        *readings,
        shown("power_mw", " W", 1000),
        state,
    )


def _reached(status: Json) -> str:
    if status["reachable"]:
        return "directly, from the internet"
    if relays := status["relays"]:
        return f"through {counted(len(relays), 'relay')}: {', '.join(map(short_id, relays))}"
    unknown = "; no peer on the internet has tried" if status["reachable"] is None else " only"
    return f"on its own network{unknown}"


def _relaying(relay: Json | None) -> str | None:
    if relay is None:
        return None
    hosts, circuits = counted(relay["hosts"], "host"), counted(relay["circuits"], "circuit")
    limited = [f"{relay['refused']} refused when full"] * bool(relay["refused"]) + [
        "slowed by `daily`"
    ] * relay["slowed"]
    return "; ".join([f"for {hosts}, on {circuits}", f"{format_bytes(relay['bytes'])} carried", *limited])


def _status_text(status: Json) -> str:
    head = facts(
        ("network", status["network"] + " (closed)" * status["closed"]),
        *(("address", addr) for addr in status["addrs"]),
        ("reached", _reached(status)),
        ("connections", receipt_chain(status["connections"])),
        ("relaying", _relaying(status["relaying"])),
        ("runtime", status["runtime"] if status["gpus"] else None),
        ("driver", status["driver"]),
        (
            "gas",
            None
            if status["gas_wei"] is None
            else f"{format_eth(status['gas_wei'])} at {status['gas_address']}",
        ),
        ("providers known", status["providers_known"]),
        ("answers", receipt_chain(status["answers"])),
    )
    gpus = table(
        ("GPU", "MODEL", "PRICE", "BUSY", "USED", "TEMP", "POWER", "STATE"), map(_gpu_row, status["gpus"])
    )
    advice = "".join(f"\n- {printable(line)}" for line in status["advice"])
    leases = [(x["id"][:8], short_id(x["buyer"]), x["state"], x["path"] or "") for x in status["leases"]]
    parts = (
        head,
        status["gpus"] and gpus,
        leases and table(("LEASE", "BUYER", "STATE", "PATH"), leases),
        f"Invitation, for `meshctl join` or `meshpeer init`:\n{status['invitation']}",
        advice and f"What keeps jobs away, or soon will:{advice}",
    )
    return "\n\n".join(part for part in parts if part)


@click.command()
@json_option
def status(as_json: bool) -> int:
    """Show GPUs and leases, and what keeps jobs away. Exits 1 if the provider is not running."""
    try:
        report(as_json, Client(Home().socket("provider")).call("GET", "/v1/status"), _status_text)
    except NotRunning:
        report(as_json, {"running": False}, lambda _: "The provider is not running. Start it: meshpeer run")
        return 1
    return 0


@click.command()
@click.option("--wait", is_flag=True, help="Return only when the last lease has ended.")
@click.option("--now", is_flag=True, help="Also stop running jobs, which move on from their checkpoints.")
@click.option("--undo", is_flag=True, help="Take jobs again.")
@json_option
def drain(wait: bool, now: bool, undo: bool, as_json: bool) -> None:
    """Take no new jobs, and let the running ones finish. It lasts through a restart."""
    home, leases = Home(), 0
    provider_settings(home)
    if undo:
        home.drain_flag.unlink(missing_ok=True)
    else:
        home.drain_flag.touch()
    with suppress(NotRunning):
        path = f"/v1/drain?draining={not undo}&wait={wait and not undo}&evict={now and not undo}"
        leases = len(Client(home.socket("provider")).call("POST", path)["leases"])
    text = "Taking jobs again." if undo else f"Draining, with {counted(leases, 'lease')} left."
    report(as_json, {"draining": not undo, "leases": leases}, lambda _: text)


def ask_provider(method: str, path: str, body: object = None) -> Json:
    try:
        return dict(Client(Home().socket("provider")).call(method, path, body))
    except NotRunning:
        raise MeshError("The provider is not running. Start it: meshpeer run") from None


def dashboard_url(port: int | None) -> str:
    return str(ask_provider("POST", "/v1/dashboard", {"port": port})["url"])


@click.command()
@click.argument("price", metavar="USDC|configured")
@json_option
def price(price: str, as_json: bool) -> None:
    """Change the price of a GPU-hour, with no restart. It lasts until the config's prices are edited."""
    body = {"price": price if price == "configured" else parse_usdc(price)}
    said = ask_provider("PATCH", f"/v1/hosts/{ask_provider('GET', '/v1/me')['id']}", body)
    prices = {gpu_name(gpu): gpu["price"] for gpu in said["gpus"]}
    report(as_json, prices, lambda _: facts(*((model, usdc(each)) for model, each in prices.items())))
