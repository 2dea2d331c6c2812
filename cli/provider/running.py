"""The commands that run a provider, show its status and control it."""

import click

from meshpeer.cli.daemon import run_node, start_logging
from meshpeer.cli.provider.connection import ask_provider, not_running_text, provider_client
from meshpeer.cli.provider.setup import provider_settings
from meshpeer.cli.provider.upkeep import downtime_text
from meshpeer.cli.render import counts_text, facts, gpu_name, json_option, report, table, usdc
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.money import format_eth, parse_usdc
from meshpeer.protocol.text import counted, format_bytes, printable, short_id
from meshpeer.sdk.client import Client, NotRunning
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json


@click.command()
@click.option("--relay", is_flag=True, help="Also relay traffic for hosts behind NAT.")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    help="The format of the log. Default: as in the config, or text.",
)
def run(relay: bool, log_format: str | None) -> None:
    """Run the provider, and sell GPUs until SIGTERM or Ctrl-C."""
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


def _gpu_state(gpu: Json) -> str:
    if gpu["fault"]:
        return str(gpu["fault"])
    if gpu["lease"]:
        return f"lease {gpu['lease'][:8]}"
    return "in other use" if gpu["occupied"] else "free"


def _gpu_row(gpu: Json) -> tuple[object, ...]:
    telemetry = gpu["telemetry"]

    def reading(key: str, unit: str, scale: int = 1) -> str:
        return "?" if telemetry[key] is None else f"{telemetry[key] / scale:.0f}{unit}"

    return (
        gpu["handle"][:12],
        gpu_name(gpu),
        usdc(gpu["price"]),
        reading("busy_percent", "%"),
        reading("memory_bytes", " GiB", 2**30),
        reading("temperature_c", " C"),
        reading("power_mw", " W", 1000),
        _gpu_state(gpu),
    )


def _reachability_text(status: Json) -> str:
    if status["reachable"]:
        return "directly, from the internet"
    if relays := status["relays"]:
        return f"through {counted(len(relays), 'relay')}: {', '.join(map(short_id, relays))}"
    if status["reachable"] is None:
        return "on its own network; no peer on the internet has tried"
    return "on its own network only"


def _relay_text(relay: Json | None) -> str | None:
    if relay is None:
        return None
    parts = [
        f"for {counted(relay['hosts'], 'host')}, on {counted(relay['circuits'], 'circuit')}",
        f"{format_bytes(relay['bytes'])} carried",
    ]
    if relay["refused"]:
        parts.append(f"{relay['refused']} refused when full")
    if relay["slowed"]:
        parts.append("slowed by `daily`")
    return "; ".join(parts)


def _overview_text(status: Json) -> str:
    gas = None
    if status["gas_wei"] is not None:
        gas = f"{format_eth(status['gas_wei'])} at {status['gas_address']}"
    downtime = status["downtime"]
    return facts(
        ("network", f"{status['network']} (closed)" if status["closed"] else status["network"]),
        ("version", status["version"]),
        *(("address", addr) for addr in status["addrs"]),
        ("reached", _reachability_text(status)),
        ("connections", counts_text(status["connections"])),
        ("relaying", _relay_text(status["relaying"])),
        ("runtime", status["runtime"] if status["gpus"] else None),
        ("maintenance", downtime and downtime_text(downtime)),
        ("driver", status["driver"]),
        ("gas", gas),
        ("providers known", status["providers_known"]),
        ("answers", counts_text(status["answers"])),
    )


def _status_text(status: Json) -> str:
    parts = [_overview_text(status)]
    if status["gpus"]:
        header = "GPU", "MODEL", "PRICE", "BUSY", "USED", "TEMP", "POWER", "STATE"
        parts.append(table(header, map(_gpu_row, status["gpus"])))
    if status["leases"]:
        rows = [
            (lease["id"][:8], short_id(lease["buyer"]), lease["state"], lease["path"] or "")
            for lease in status["leases"]
        ]
        parts.append(table(("LEASE", "BUYER", "STATE", "PATH"), rows))
    parts.append(f"Invitation, for `meshctl join` or `meshpeer init`:\n{status['invitation']}")
    if status["advice"]:
        advice = "".join(f"\n- {printable(line)}" for line in status["advice"])
        parts.append(f"What keeps jobs away, or soon will:{advice}")
    return "\n\n".join(parts)


@click.command()
@json_option
def status(as_json: bool) -> int:
    """Show the provider's GPUs and leases.

    The command also lists any problem that keeps jobs away. It exits with 1 if the provider is not running.
    """
    try:
        report(as_json, provider_client().call("GET", "/v1/status"), _status_text)
    except NotRunning:
        report(as_json, {"running": False, "home": str(Home().path)}, lambda _: not_running_text())
        return 1
    return 0


def _unattended_containers(home: Home, *, kill: bool) -> int:
    from meshpeer.peer.node.adapters import keys_of
    from meshpeer.peer.runtimes.docker.engine import Engine
    from meshpeer.peer.runtimes.docker.unattended import count_containers

    settings = provider_settings(home)
    if settings.runtime != "docker":
        return 0
    owner = keys_of(home.path, settings.network, "provider").identity.id
    return count_containers(Engine(settings.docker.url), owner, kill=kill)


@click.command()
@click.option("--wait", is_flag=True, help="Return only when the last lease has ended.")
@click.option(
    "--now", is_flag=True, help="Also stop the running jobs. They resume elsewhere from their checkpoints."
)
@click.option("--undo", is_flag=True, help="Take jobs again.")
@json_option
def drain(wait: bool, now: bool, undo: bool, as_json: bool) -> None:
    """Take no new jobs, and let the running ones finish.

    The host stays drained after a restart, until you run `meshpeer drain --undo`.
    """
    home = Home()
    if not home.holder("provider"):  # a mistake in the config must not keep a running host from draining
        provider_settings(home)
    if undo:
        home.drain_flag.unlink(missing_ok=True)
    else:
        home.drain_flag.touch()
    try:  # this works on a provider of any version, since an upgrade may need it
        path = f"/v1/drain?draining={not undo}&wait={wait and not undo}&evict={now and not undo}"
        leases = len(Client(home.socket("provider")).call("POST", path)["leases"])
    except NotRunning:
        leases = _unattended_containers(home, kill=now and not undo)
        if leases and wait:
            raise MeshError(
                f"The provider is not running, and has left {counted(leases, 'container')}. "
                "Start it to let them finish, or end them with `meshpeer drain --now`."
            ) from None
    text = "Taking jobs again." if undo else f"Draining, with {counted(leases, 'lease')} left."
    report(as_json, {"draining": not undo, "leases": leases}, lambda _: text)


def dashboard_url(port: int | None) -> str:
    return str(ask_provider("POST", "/v1/dashboard", {"port": port})["url"])


@click.command()
@click.argument("price", metavar="USDC|configured")
@json_option
def price(price: str, as_json: bool) -> None:
    """Change the price of a GPU-hour, without a restart.

    The new price applies until you edit the prices in the config. Give `configured` to go back to the
    config's prices.
    """
    body = {"price": price if price == "configured" else parse_usdc(price)}
    own_id = ask_provider("GET", "/v1/me")["id"]
    host_report = ask_provider("PATCH", f"/v1/hosts/{own_id}", body)
    prices = {gpu_name(gpu): gpu["price"] for gpu in host_report["gpus"]}
    report(as_json, prices, lambda _: facts(*((model, usdc(each)) for model, each in prices.items())))
