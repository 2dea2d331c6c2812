"""The commands for those who share an agent, and for an operator's hosts."""

import click

from meshpeer.cli.job_options import checked_by, usdc_option
from meshpeer.cli.render import json_option, note, report, table, usdc
from meshpeer.protocol.money import parse_usdc
from meshpeer.protocol.text import short_id
from meshpeer.sdk import InputError, Mesh
from meshpeer.sdk.jobs import Json


def _tokens_table(tokens: list[Json]) -> str:
    rows = [
        (
            each["name"],
            "revoked" if each["revoked"] else each["kind"],
            *(usdc(each[key]) for key in ("limit", "spent", "reserved", "left")),
        )
        for each in tokens
    ]
    return table(("NAME", "KIND", "LIMIT", "SPENT", "RESERVED", "LEFT"), rows) if rows else "No tokens."


@click.group()
def token() -> None:
    """Let a team share this agent, each with a credit limit and jobs of their own.

    \b
      meshctl token create ana --limit 200
    """


@token.command()
@click.argument("name")
@usdc_option("--limit", help="Most for all of its jobs.")
@click.option("--metrics", is_flag=True, help="For Prometheus: it can read metrics and nothing else.")
@json_option
def create(name: str, limit: str | None, metrics: bool, as_json: bool) -> None:
    """Make a token, and print it this once.

    \b
      meshctl token create ana --limit 200
      meshctl token create prometheus --metrics > deploy/monitoring/token
    """
    if (limit is None) != metrics:
        raise InputError("Give either its --limit, in USDC (0 for free hosts alone), or --metrics.")
    with Mesh() as mesh:
        made = mesh.create_token(name, limit or "0", metrics=metrics)
    report(as_json, made, lambda _: str(made["secret" if metrics else "token"]))
    if metrics:
        note(f"the metrics are at {made['url']}/metrics")
    elif made["token"].endswith("/"):
        note("it works on this machine. For others, run `meshctl agent share` before you make their tokens")


@token.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """Show each token's credit. With a named token, your own.

    \b
      meshctl token list
    """
    with Mesh() as mesh:
        report(as_json, [credit] if (credit := mesh.me()["credit"]) else mesh.tokens(), _tokens_table)


@token.command("limit")
@click.argument("name")
@click.argument("limit", metavar="USDC", callback=checked_by(parse_usdc))
@json_option
def set_limit(name: str, limit: str, as_json: bool) -> None:
    """Change a token's limit to a new total.

    \b
      meshctl token limit ana 500
    """
    with Mesh() as mesh:
        report(as_json, mesh.limit_token(name, limit), lambda changed: _tokens_table([changed]))


@token.command()
@click.argument("name")
@json_option
def revoke(name: str, as_json: bool) -> None:
    """End a token. Its jobs go on.

    \b
      meshctl token revoke ana
    """
    with Mesh() as mesh:
        report(as_json, mesh.revoke_token(name), lambda changed: _tokens_table([changed]))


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
