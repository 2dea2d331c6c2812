"""The commands that set a host up and check it."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshpeer.cli.buyer.networks import describe_network, network_options
from meshpeer.cli.daemon import run_node
from meshpeer.cli.render import gpu_name, json_option, report, table
from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.protocol.text import counted, format_ops, printable
from meshpeer.sdk.client import Client
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json

if TYPE_CHECKING:
    from meshpeer.peer.config.settings import ProviderSettings


def provider_settings(home: Home) -> "ProviderSettings":
    from meshpeer.peer.config.settings import ProviderSettings, load

    if not home.provider_file.exists():
        raise MeshError(f"There is no {home.provider_file}. Make one with `meshpeer init`.")
    return load(ProviderSettings, home.provider_file)


@click.command()
@click.argument("network")
@network_options
@click.option("--price", metavar="USDC", help="For a GPU-hour. Needed with a chain; otherwise 0.")
@click.option("--payout", "payout_address", metavar="ADDRESS", help="Receives the earnings.")
@click.option("--allow", metavar="BUYER", multiple=True, help="Serve only these ids, or x402 addresses.")
@click.option(
    "--runtime",
    type=click.Choice(["docker", "process", "kubernetes"]),
    help="Default: docker, or process if free.",
)
@click.option("--operator", "operators", metavar="KEY", multiple=True, help="From `meshctl hosts --key`.")
@click.option("--region", metavar="NAME", help="Where it is, for buyers who ask: eu-de, us-west.")
@click.option("--listen", metavar="MULTIADDR", multiple=True, help="Default: port 4801, everywhere.")
@click.option("--relay", is_flag=True, help="Relay for hosts behind NAT. Alone, it needs no GPU.")
@click.option(
    "--x402", type=click.IntRange(1, 65535), metavar="PORT", help="Also sell to x402 clients over HTTP."
)
@click.option("--simulate", metavar="SPEC", help="Pretend to have these GPUs (devnet only).")
@click.option(
    "--with",
    "more",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Further settings, in TOML.",
)
@click.option("--force", is_flag=True, help="Replace the config. Keys and the ledger are kept.")
@json_option
def init(
    network: str, x402: int | None, relay: bool, more: Path | None, force: bool, as_json: bool, **given: Any
) -> None:
    """Write the config and make this host's keys. Give the network's name, or an invitation.

    \b
      meshpeer init my-lab --allow 12D3KooW...
      meshpeer init meshpeer:eNqLVs... --relay
      meshpeer init base --rpc URL --price 2.50 --payout 0x...
    """
    from meshpeer.ledger.eip712 import checksummed
    from meshpeer.peer.config.settings import ProviderSettings, check, read, save
    from meshpeer.peer.node.adapters import find_gpus, keys_of
    from meshpeer.simulations.dev_chain import DevChain

    home = Home()
    if home.provider_file.exists() and not force:
        raise InputError(f"{home.provider_file} exists. Edit it, or replace it with --force.")
    where = {key: given.pop(key) for key in ("peers", "members", "mdns", "chain", "rpc", "token")}
    joined = describe_network(network, **where)
    chain, given["x402"] = joined.chain, x402 and {"port": x402}
    given = (read(more) if more else {}) | {key: value for key, value in given.items() if value}
    sell = not relay or bool(given.keys() & {"simulate", "price", "allow"})
    if chain and sell and "price" not in given:
        raise InputError("A network with a chain needs a price. Give one, as in --price 2.50.")
    fields = {"price": "0", "runtime": "docker" if chain and sell else "process"} | given
    relaying: Json = {"relay": {}, "sell": sell} if relay else {}
    settings = check(ProviderSettings, fields | relaying | {"network": joined})
    gpus = find_gpus(settings.simulate).devices if sell and not settings.kubernetes else ()
    keys = keys_of(home.path, settings.network, "provider")
    if chain and chain.is_play and sell:
        DevChain(chain.rpc_url).give_gas(keys.authorizer.address)
    save(settings, home.provider_file)
    made = {
        "config": str(home.provider_file),
        "id": keys.identity.id,
        "gas_address": checksummed(keys.authorizer.address) if chain and sell else None,
        "gpus": len(gpus),
        "simulated": bool(settings.simulate),
    }
    found = counted(len(gpus), "simulated GPU" if settings.simulate else "GPU")
    found = "a cluster" if settings.kubernetes else found
    open_to_all = settings.charges and settings.runtime != "process"
    unlisted = (
        "" if settings.allow or open_to_all else "Add your buyers' ids to `allow` there, or no job can run.\n"
    )
    gas = (
        f"Send a little ETH for gas to the hot key, {made['gas_address']}.\n"
        if chain and not chain.is_play
        else ""
    )
    text = f"Wrote {home.provider_file}, for {found}.\n{unlisted}{gas}"
    text = text if sell else f"Wrote {home.provider_file}, for a relay that sells nothing.\n"
    closed = " Its network is closed, so the others must add it to their `members`." if joined.members else ""
    text += f"This host's id is {made['id']}.{closed}\n"
    text += "Next: `meshpeer doctor`, then `meshpeer run`."
    report(as_json, made, lambda _: text)


@click.command()
@json_option
def benchmark(as_json: bool) -> None:
    """Take a buyer's challenge, and keep the result for the record. The provider must be stopped."""
    from meshpeer.gpu.proof.plan import implausible
    from meshpeer.peer.node.provider_main import open_gpus
    from meshpeer.peer.runtimes.gpu_benchmarks import Benchmarks, by_kind

    home, results = Home(), []
    settings = provider_settings(home) if home.provider_file.exists() else None
    if home.lock("provider") is None:
        raise MeshError("It needs the GPUs to itself. Run `meshpeer drain --wait`, and stop the provider.")

    async def measure() -> None:
        async with open_gpus(settings, "benchmark") as (gpus, workers, measured):
            for kind, alike in by_kind(measured).items():
                claim, verdict = await Benchmarks(home.path, gpus, workers).measure(alike)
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


@click.command()
@json_option
def doctor(as_json: bool) -> int:
    """Try the GPUs, runtime, chain, reachability and clock. Exits 1 if one fails."""
    from meshpeer.peer.discovery.probes import Summary
    from meshpeer.peer.node.doctor import Doctor, Finding

    home, findings = Home(), list[Finding]()
    settings, client = provider_settings(home), Client(home.socket("provider"))
    running = (
        None if home.lock("provider") is not None else lambda: Summary(**client.call("GET", "/v1/probe"))
    )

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
