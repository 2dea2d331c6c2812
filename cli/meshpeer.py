"""The provider's command."""

import logging
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

from meshpeer.cli.daemon import run_node, start_logging
from meshpeer.cli.networks import describe_network, network_options
from meshpeer.cli.render import HELP, facts, gpu_name, json_option, report, run_program, table, usdc
from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.protocol.text import counted, format_duration, format_ops, printable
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
@click.option("--allow", metavar="BUYER_ID", multiple=True, help="Serve only these buyers.")
@click.option(
    "--runtime", type=click.Choice(["docker", "process"]), help="Default: docker, or process if free."
)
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
    fields = {"price": "0", "runtime": "docker" if rpc else "process"} | {
        key: value for key, value in given.items() if value
    }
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
    open_to_all = settings.charges and settings.runtime == "docker"
    unlisted = (
        "" if settings.allow or open_to_all else "Add your buyers' ids to `allow` there, or no job can run.\n"
    )
    text = (
        f"Wrote {home.provider_file}, for {found}.\n{unlisted}Next: `meshpeer doctor`, then `meshpeer run`."
    )
    report(as_json, made, lambda _: text)


@meshpeer.command()
def run() -> None:
    """Sell GPUs until SIGTERM or Ctrl-C."""
    from meshpeer.peer.hosting import run_provider

    home = Home()
    settings = _settings(home)
    if home.lock("provider") is None:
        raise MeshError(f"A provider is already running in {home.path}. See `meshpeer status`.")
    start_logging()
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


def _status_text(status: Json) -> str:
    head = facts(
        ("network", status["network"]),
        *(("address", addr) for addr in status["addrs"]),
        ("runtime", status["runtime"]),
        ("driver", status["driver"]),
        ("providers known", status["providers_known"]),
        (
            "answers",
            ", ".join(f"{n} {kind.replace('_', ' ')}" for kind, n in status["answers"].items()) or None,
        ),
    )
    gpus = table(
        ("GPU", "MODEL", "PRICE", "BUSY", "USED", "TEMP", "POWER", "STATE"), map(_gpu_row, status["gpus"])
    )
    advice = "".join(f"\n- {printable(line)}" for line in status["advice"])
    return f"{head}\n\n{gpus}" + (f"\n\nWhat keeps jobs away:{advice}" if advice else "")


@meshpeer.command()
@json_option
def status(as_json: bool) -> int:
    """Show GPUs and leases, and what keeps jobs away. Exits 1 if the provider is not running."""
    try:
        report(as_json, Client(Home().socket("provider")).call("GET", "/v1/status"), _status_text)
    except NotRunning:
        report(as_json, {"running": False}, lambda _: "The provider is not running. Start it: meshpeer run")
        return 1
    return 0


@meshpeer.command()
@click.option("--wait", is_flag=True, help="Return only when the last lease has ended.")
@click.option("--undo", is_flag=True, help="Take jobs again.")
@json_option
def drain(wait: bool, undo: bool, as_json: bool) -> None:
    """Take no new jobs, and let the running ones finish. It lasts through a restart."""
    home, leases = Home(), 0
    _settings(home)
    if undo:
        home.drain_flag.unlink(missing_ok=True)
    else:
        home.drain_flag.touch()
    with suppress(NotRunning):
        path = f"/v1/drain?draining={not undo}&wait={wait and not undo}"
        leases = len(Client(home.socket("provider")).call("POST", path)["leases"])
    text = "Taking jobs again." if undo else f"Draining, with {counted(leases, 'lease')} left."
    report(as_json, {"draining": not undo, "leases": leases}, lambda _: text)


@meshpeer.command()
@json_option
def benchmark(as_json: bool) -> None:
    """Take a buyer's challenge, and keep the result for the record. The provider must be stopped."""
    from meshpeer.gpu.proof.plan import implausible
    from meshpeer.peer.hosting import Benchmarks, by_kind
    from meshpeer.peer.node import find_gpus

    home, results = Home(), []
    gpus = find_gpus(_settings(home).simulate if home.provider_file.exists() else None)
    if home.lock("provider") is None:
        raise MeshError("It needs the GPUs to itself. Run `meshpeer drain --wait`, and stop the provider.")

    async def measure() -> None:
        for kind, alike in by_kind(gpus.devices).items():
            claim, verdict = await Benchmarks(home.path, gpus).measure(alike)
            described = {"gpu_model": kind.model, "gpu_count": len(alike), "simulated": kind.simulated}
            sweep = {"sweep_ms": round(verdict.sweep_s * 1000), "doubt": implausible(kind, claim)}
            results.append(described | claim.model_dump() | sweep)

    def row(result: Json) -> tuple[object, ...]:
        speed = "scaled down" if result["simulated"] else format_ops(result["ops_per_s"])
        verdict = f"refused for {result['doubt']}" if result["doubt"] else "passes"
        return (
            gpu_name(result),
            result["gpu_count"],
            result["backend"],
            speed,
            f"{result['sweep_ms']} ms",
            verdict,
        )

    run_node(measure)
    report(
        as_json,
        results,
        lambda _: table(("GPU", "COUNT", "BACKEND", "INT8 SPEED", "VRAM SWEEP", ""), map(row, results)),
    )


@meshpeer.command()
@json_option
def doctor(as_json: bool) -> int:
    """Try the GPUs, runtime, chain, reachability and clock. Exits 1 if one fails."""
    from meshpeer.peer.doctor import Doctor, Finding

    home, findings = Home(), list[Finding]()
    settings, client = _settings(home), Client(home.socket("provider"))
    running = None if home.lock("provider") is not None else lambda: client.call("GET", "/v1/probe")

    def tell(finding: Finding) -> None:
        findings.append(finding)
        if not as_json:
            mark = {True: "ok", False: "FAILED", None: "untried"}[finding.ok]
            print(f"{mark:8} {finding.check:13} {printable(finding.detail)}", flush=True)

    logging.disable()  # each warning is also a finding
    run_node(lambda: Doctor(home.path, settings, running).examine(tell))
    if as_json:
        report(True, [finding._asdict() for finding in findings], str)
    return any(finding.ok is False for finding in findings)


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
