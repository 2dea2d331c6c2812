"""meshctl secret."""

import os
import sys
from getpass import getpass

import click

from meshpeer.cli.render import json_option, report
from meshpeer.sdk import InputError, Mesh

# This is more than a variable can hold, so the agent refuses a value that is too long, and names the limit.
READ_CHARS = 2**17


@click.group()
def secret() -> None:
    """Manage the stored secrets that `--secret` can use.

    A job still gets a stored secret after the agent has restarted.

    \b
      meshctl secret set HF_TOKEN
    """


def _value_of(name: str) -> str:
    """Read a secret's value from a pipe, or else from the environment, or else from the terminal."""
    is_terminal = sys.stdin.isatty()
    piped = "" if is_terminal else sys.stdin.read(READ_CHARS).removesuffix("\n").removesuffix("\r")
    value = piped or os.environ.get(name)
    if not value and is_terminal:
        value = getpass(f"{name}: ")
    if not value:
        raise InputError(f"There is no value for {name}. Export it, or pipe it in.")
    return value


@secret.command("set")
@click.argument("name")
@json_option
def set_secret(name: str, as_json: bool) -> None:
    """Store a secret.

    The value comes from standard input if you pipe it in, and otherwise from the environment variable NAME.
    If that is not set, the command asks for the value.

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
        secrets = mesh.secrets()
        report(as_json, secrets, lambda _: "\n".join(each["name"] for each in secrets) or "No secrets.")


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
