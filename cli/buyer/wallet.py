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
    help="Its first line. Default: $MESHPEER_PASSPHRASE_FILE, or else ask.",
)


def _secret(what: str, *, new: bool = False) -> str:
    """Never from an argument, which other users can see."""
    if sys.stdin.isatty():
        return str(click.prompt(what, hide_input=True, confirmation_prompt=new, err=True))
    if not (line := sys.stdin.readline(4096)):
        raise InputError(f"No {what.lower()} was given. Type it at a terminal, or pipe it in.")
    return line.rstrip("\r\n")


def _passphrase(path: str | None, *, new: bool = False) -> str:
    if path is None:
        return _secret("Passphrase", new=new)
    from meshpeer.peer.config.keystore import read_passphrase

    return read_passphrase(os.path.expanduser(path))


def _wallet_text(found: Json) -> str:
    return facts(
        ("address", f"{found['address']} (send USDC here)"),
        *((key.replace("_", " "), usdc(found[key])) for key in ("balance", "in_channels", "spent")),
        (
            "gas",
            f"{format_eth(found['gas_wei'])} at {found['gas_address']} (only to withdraw from a lost host)",
        ),
        ("locked", "yes: run `meshctl wallet unlock`" if found["locked"] else None),
    )


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def wallet(context: click.Context, as_json: bool) -> None:
    """Show your address and where your money is; or create, import or unlock the wallet.

    \b
      meshctl wallet
      meshctl wallet create
    """
    if context.invoked_subcommand is None:
        with Mesh() as mesh:
            report(as_json, mesh.wallet(), _wallet_text)


def _walletless(mesh: Mesh) -> "NetworkSettings":
    from meshpeer.peer.config.settings import NetworkSettings, load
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
    from meshpeer.ledger.eip712 import checksummed
    from meshpeer.peer.node.adapters import keystore_of
    from meshpeer.simulations.devnet import enrol

    keystore, chain_id = keystore_of(mesh.home.path, network), network.chain and network.chain.chain_id
    keystore.save(key, passphrase)
    made = {"address": checksummed(key.address), "keystore": str(keystore.path)}
    text = (
        f"Your address is {made['address']}. Send USDC to it, on chain {chain_id}.\n"
        f"Back up {keystore.path} and its passphrase: without both, the money is lost."
    )
    report(as_json, made, lambda _: text)
    enrol(mesh.home, network)
    mesh.stop_agent()  # it reads the wallet as it starts
    mesh.unlock(passphrase)


@wallet.command()
@passphrase_option
@json_option
def create(passphrase_file: str | None, as_json: bool) -> None:
    """Make a wallet for this network, as an encrypted keystore.

    \b
      meshctl wallet create --passphrase-file ~/.mesh-pass
    """
    from meshpeer.ledger.eip712 import EvmKey

    with Mesh() as mesh:
        network = _walletless(mesh)
        _install(mesh, network, EvmKey(os.urandom(32)), _passphrase(passphrase_file, new=True), as_json)


@wallet.command("import")
@click.argument("file", type=click.File("rb"), required=False)
@passphrase_option
@json_option
def import_(file: BinaryIO | None, passphrase_file: str | None, as_json: bool) -> None:
    """Use a wallet that you have. FILE is a keystore or a private key; without it, the key is asked for.

    \b
      meshctl wallet import keystore.json
    """
    from meshpeer.peer.config.keystore import FILE_BYTES, decrypt, parse_key

    with Mesh() as mesh:
        network = _walletless(mesh)
        text = file.read(FILE_BYTES).decode("utf-8-sig", "replace") if file else _secret("Private key")
        if text.lstrip().startswith("{"):
            passphrase = _passphrase(passphrase_file)
            key = decrypt(text.encode(), passphrase)
        else:
            key, passphrase = parse_key(text), _passphrase(passphrase_file, new=True)
        _install(mesh, network, key, passphrase, as_json)


@wallet.command()
@passphrase_option
@json_option
def unlock(passphrase_file: str | None, as_json: bool) -> None:
    """Let the agent make deposits, until it stops.

    \b
      meshctl wallet unlock
    """
    with Mesh() as mesh:
        mesh.unlock(_passphrase(passphrase_file))
    report(as_json, {"locked": False}, lambda _: "The wallet is unlocked until the agent stops.")
