"""meshctl secret."""

import os
import sys
from getpass import getpass

import click

from meshpeer.cli.render import json_option, report
from meshpeer.sdk import InputError, Mesh

READ_CHARS = 2**17  # more than a variable can hold, so that the agent's refusal names the limit


@click.group()
def secret() -> None:
    """Store secrets for `--secret`, so that a job still has them after the agent has restarted.

    \b
      meshctl secret set HF_TOKEN
    """


def _value_of(name: str) -> str:
    """What is piped in; or else the variable of that name; or else what the user types."""
    is_terminal = sys.stdin.isatty()
    piped = "" if is_terminal else sys.stdin.read(READ_CHARS).removesuffix("\n").removesuffix("\r")
    value = piped or os.environ.get(name) or (getpass(f"{name}: ") if is_terminal else "")
    if not value:
        raise InputError(f"There is no value for {name}. Export it, or pipe it in.")
    return value


@secret.command("set")
@click.argument("name")
@json_option
def set_secret(name: str, as_json: bool) -> None:
    """Store a secret: from standard input, or else from your environment, or else as you type it.

    \b
      meshctl secret set HF_TOKEN
      meshctl secret set WANDB_API_KEY < key.txt
    """
    if not name.isidentifier():
        raise InputError("Give only the secret's name. Its value would stay in your shell's history.")
    value = _value_of(name)
    with Mesh() as mesh:
        report(as_json, mesh.set_secret(name, value), lambda _: f"Stored {name}.")


@secret.command("list")
@json_option
def list_secrets(as_json: bool) -> None:
    """List the names of your stored secrets.

    \b
      meshctl secret list
    """
    with Mesh() as mesh:
        report(
            as_json, mesh.secrets(), lambda all_: "\n".join(each["name"] for each in all_) or "No secrets."
        )


@secret.command("rm")
@click.argument("name")
@json_option
def remove_secret(name: str, as_json: bool) -> None:
    """Delete a stored secret.

    \b
      meshctl secret rm HF_TOKEN
    """
    with Mesh() as mesh:
        report(as_json, mesh.remove_secret(name), lambda _: f"Removed {name}.")
