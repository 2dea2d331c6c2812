"""`meshctl hosts`, with which an operator sees and changes its own hosts."""

import click

from meshpeer.cli.render import json_option, report, table, usdc
from meshpeer.protocol.text import short_id
from meshpeer.sdk import InputError, Mesh
from meshpeer.sdk.jobs import Json


def _host_row(host: Json) -> tuple[object, ...]:
    host_report = host["report"]
    if host_report is None:
        return short_id(host["id"]), "", f"down: {host['problem']:.60}", "", "", ""
    gpus = host_report["gpus"]
    if any(gpu["fault"] for gpu in gpus):
        state = "a GPU has failed"
    elif host_report["draining"]:
        state = "draining"
    else:
        state = "up"
    leased = [gpu for gpu in gpus if gpu["lease"]]
    prices = sorted({gpu["price"] for gpu in gpus})
    return (
        short_id(host["id"]),
        host_report["name"],
        state,
        f"{len(leased)} of {len(gpus)}",
        ", ".join(map(usdc, prices)),
        usdc(host_report["claimed"] + host_report["unclaimed"]),
    )


def _hosts_table(hosts: list[Json]) -> str:
    if not hosts:
        return "No host lists your key. Add what `meshctl hosts --key` prints to each one's `operators`."
    return table(("HOST", "NAME", "STATE", "LEASED", "PRICE/GPU-HOUR", "EARNED"), map(_host_row, hosts))


@click.command()
@click.argument("host", required=False)
@click.option("--key", is_flag=True, help="Print your operator key, for `operators` in each host's config.")
@click.option(
    "--drain/--undrain", default=None, help="Stop HOST from taking new jobs, or let it take them again."
)
@click.option("--price", metavar="USDC|configured", help="Change HOST's price for a GPU-hour.")
@json_option
def hosts(host: str | None, key: bool, drain: bool | None, price: str | None, as_json: bool) -> None:
    """List the hosts that you operate, or change one of them.

    The agent reaches them over the mesh.

    \b
      meshctl hosts --key
      meshctl hosts 7xKp2mQa --price 2.40
    """
    if not host and (drain is not None or price):
        raise InputError("Name the HOST to change. `meshctl hosts` lists them.")
    with Mesh() as mesh:
        if key:
            operator_key = mesh.me()["operator_key"]
            if not operator_key:
                raise InputError("Only the agent's owner has an operator key.")
            report(as_json, {"key": operator_key}, lambda _: str(operator_key))
        elif host:
            host_report = mesh.change_host(host, draining=drain, price=price)
            report(as_json, [{"id": host_report["id"], "report": host_report, "problem": None}], _hosts_table)
        else:
            report(as_json, mesh.hosts(), _hosts_table)
