"""meshctl hosts: for their operator."""

import click

from meshpeer.cli.render import json_option, report, table, usdc
from meshpeer.protocol.text import short_id
from meshpeer.sdk import InputError, Mesh
from meshpeer.sdk.jobs import Json


def _host_row(host: Json) -> tuple[object, ...]:
    if (said := host["report"]) is None:
        return short_id(host["id"]), "", f"down: {host['problem']:.60}", "", "", ""
    gpus, prices = said["gpus"], sorted({gpu["price"] for gpu in said["gpus"]})
    state = (
        "a GPU has failed" if any(gpu["fault"] for gpu in gpus) else "draining" if said["draining"] else "up"
    )
    leased = f"{sum(bool(gpu['lease']) for gpu in gpus)} of {len(gpus)}"
    return (
        short_id(host["id"]),
        said["name"],
        state,
        leased,
        ", ".join(map(usdc, prices)),
        usdc(said["claimed"] + said["unclaimed"]),
    )


def _hosts_table(found: list[Json]) -> str:
    if not found:
        return "No host lists your key. Add what `meshctl hosts --key` prints to each one's `operators`."
    return table(("HOST", "NAME", "STATE", "LEASED", "PRICE/GPU-HOUR", "EARNED"), map(_host_row, found))


@click.command()
@click.argument("host", required=False)
@click.option("--key", is_flag=True, help="Print your operator key, for `operators` in each host's config.")
@click.option("--drain/--undrain", default=None, help="Have that HOST take no new jobs, or take them again.")
@click.option("--price", metavar="USDC|configured", help="Change that HOST's price for a GPU-hour.")
@json_option
def hosts(host: str | None, key: bool, drain: bool | None, price: str | None, as_json: bool) -> None:
    """See and steer the hosts that you operate, over the mesh.

    \b
      meshctl hosts --key
      meshctl hosts 7xKp2mQa --price 2.40
    """
    if not host and (drain is not None or price):
        raise InputError("Name the HOST to change. `meshctl hosts` lists them.")
    with Mesh() as mesh:
        if key:
            if not (found := mesh.me()["operator_key"]):
                raise InputError("Only the agent's owner has an operator key.")
            report(as_json, {"key": found}, lambda _: str(found))
        elif host:
            said = mesh.change_host(host, draining=drain, price=price)
            report(as_json, [{"id": said["id"], "report": said, "problem": None}], _hosts_table)
        else:
            report(as_json, mesh.hosts(), _hosts_table)
