"""meshctl wallet."""

import os
import sys
from typing import TYPE_CHECKING, BinaryIO

import click

from meshpeer.cli.render import facts, json_option, report, usdc
from meshpeer.protocol.money import format_eth
from meshpeer.sdk import InputError, Mesh, MeshError
from meshpeer.sdk.jobs import Json

if TYPE_CHECKING:
    from meshpeer.ledger.eip712 import EvmKey
    from meshpeer.peer.config.settings import NetworkSettings

passphrase_option = click.option(
    "--passphrase-file",
    metavar="FILE",
    envvar="MESHPEER_PASSPHRASE_FILE",
    help="Read the passphrase from this file's first line. "
    "Default: $MESHPEER_PASSPHRASE_FILE, or ask for it.",
)


def _read_secret(what: str, *, new: bool = False) -> str:
    """Read a secret from the terminal or a pipe. An argument would be visible to other users."""
    if sys.stdin.isatty():
        return str(click.prompt(what, hide_input=True, confirmation_prompt=new, err=True))
    line = sys.stdin.readline(4096)
    if not line:
        raise InputError(f"No {what.lower()} was given. Type it at a terminal, or pipe it in.")
    return line.rstrip("\r\n")


def _passphrase(path: str | None, *, new: bool = False) -> str:
    if path is None:
        return _read_secret("Passphrase", new=new)
    from meshpeer.peer.config.keystore import read_passphrase

    return read_passphrase(os.path.expanduser(path))


def _wallet_text(wallet: Json) -> str:
    return facts(
        ("address", f"{wallet['address']} (send USDC here)"),
        *((key.replace("_", " "), usdc(wallet[key])) for key in ("balance", "in_channels", "spent")),
        (
            "gas",
            f"{format_eth(wallet['gas_wei'])} at {wallet['gas_address']} (only to withdraw from a lost host)",
        ),
        ("locked", "yes: run `meshctl wallet unlock`" if wallet["locked"] else None),
    )


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def wallet(context: click.Context, as_json: bool) -> None:
    """Show your wallet, or create, import or unlock it.

    With no subcommand, this shows your address and where your money is.

    \b
      meshctl wallet
      meshctl wallet create
    """
    if context.invoked_subcommand is None:
        with Mesh() as mesh:
            report(as_json, mesh.wallet(), _wallet_text)


def _network_for_new_wallet(mesh: Mesh) -> "NetworkSettings":
    """Return the current network's settings. Raise MeshError if it cannot take a new wallet now."""
    from meshpeer.peer.config.settings import NetworkSettings
    from meshpeer.peer.config.settings_file import load
    from meshpeer.peer.node.adapters import keystore_of

    if not mesh.home.network_file.exists():
        raise MeshError("A wallet belongs to a network. Run `meshctl join NETWORK` first.")
    network = load(NetworkSettings, mesh.home.network_file)
    if network.chain is None:
        raise MeshError(f"Network {network.name} is free, so it needs no wallet.")
    keystore_of(mesh.home.path, network).refuse_if_present()
    if network.chain.is_play and (mesh.jobs(0) or any(c["state"] != "closed" for c in mesh.channels())):
        raise MeshError("The play wallet is in use. End its jobs, and run `meshctl channels close --all`.")
    return network


def _install(mesh: Mesh, network: "NetworkSettings", key: "EvmKey", passphrase: str, as_json: bool) -> None:
    """Store the key as the network's wallet, and restart the agent with that wallet unlocked."""
    from meshpeer.ledger.eip712 import checksummed
    from meshpeer.peer.node.adapters import keystore_of
    from meshpeer.simulations.devnet import enrol

    keystore = keystore_of(mesh.home.path, network)
    chain_id = network.chain.chain_id if network.chain else None
    keystore.save(key, passphrase)
    created = {"address": checksummed(key.address), "keystore": str(keystore.path)}
    text = (
        f"Your address is {created['address']}. Send USDC to it, on chain {chain_id}.\n"
        f"Back up {keystore.path} and its passphrase: without both, the money is lost."
    )
    report(as_json, created, lambda _: text)
    enrol(mesh.home, network)
    mesh.stop_agent()  # The agent reads the wallet only when it starts.
    mesh.unlock(passphrase)


@wallet.command()
@passphrase_option
@json_option
def create(passphrase_file: str | None, as_json: bool) -> None:
    """Create a wallet for this network.

    The wallet is stored as an encrypted keystore.

    \b
      meshctl wallet create --passphrase-file ~/.mesh-pass
    """
    from meshpeer.ledger.eip712 import EvmKey

    with Mesh() as mesh:
        network = _network_for_new_wallet(mesh)
        _install(mesh, network, EvmKey(os.urandom(32)), _passphrase(passphrase_file, new=True), as_json)


@wallet.command("import")
@click.argument("file", type=click.File("rb"), required=False)
@passphrase_option
@json_option
def import_(file: BinaryIO | None, passphrase_file: str | None, as_json: bool) -> None:
    """Import a wallet that you already have.

    FILE holds a keystore or a private key. If you leave out FILE, the command asks for the private key.

    \b
      meshctl wallet import keystore.json
    """
    from meshpeer.peer.config.keystore import FILE_BYTES, decrypt, parse_key

    with Mesh() as mesh:
        network = _network_for_new_wallet(mesh)
        text = file.read(FILE_BYTES).decode("utf-8-sig", "replace") if file else _read_secret("Private key")
        if text.lstrip().startswith("{"):
            passphrase = _passphrase(passphrase_file)
            key = decrypt(text.encode(), passphrase)
        else:
            key = parse_key(text)
            passphrase = _passphrase(passphrase_file, new=True)
        _install(mesh, network, key, passphrase, as_json)


@wallet.command()
@passphrase_option
@json_option
def unlock(passphrase_file: str | None, as_json: bool) -> None:
    """Unlock the wallet, so that the agent can make deposits.

    The wallet stays unlocked until the agent stops.

    \b
      meshctl wallet unlock
    """
    with Mesh() as mesh:
        mesh.unlock(_passphrase(passphrase_file))
    report(as_json, {"locked": False}, lambda _: "The wallet is unlocked until the agent stops.")
