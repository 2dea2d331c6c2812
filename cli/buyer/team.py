"""meshctl token: for those who share an agent."""

import click

from meshpeer.cli.buyer.job_options import checked_by, usdc_option
from meshpeer.cli.render import json_option, note, report, table, usdc
from meshpeer.protocol.money import parse_usdc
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
