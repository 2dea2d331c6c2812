"""A node's keys on disk: one file for each network and role, readable by its owner alone."""

import json
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from meshpeer.ledger.eip712 import EvmKey
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.signed import Mesh

VERSION = 1
_NAMES = ("node", "wallet", "authorizer")


class Keys(NamedTuple):
    identity: Identity
    wallet: EvmKey  # holds a buyer's play money, or the money from which a host pays its volunteers
    authorizer: EvmKey  # a provider's hot key, or the key that signs the vouchers of a buyer's play wallet


def make_private_folder(path: Path) -> None:
    if not path.is_dir():
        make_private_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)


def write_private(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Write a file that only its owner can read, atomically and durably.

    Without `replace`, it raises FileExistsError if the file exists.
    """
    make_private_folder(path.parent)
    fd, partial = tempfile.mkstemp(dir=path.parent)
    try:
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(fd)
        if replace:
            os.replace(partial, path)
        else:
            os.link(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def read_private(path: Path) -> bytes:
    if path.stat().st_mode & 0o077:
        raise MeshError(f"Other users can read {path}. Run: chmod 600 {path}")
    return path.read_bytes()


def load_keys(folder: Path, mesh: Mesh) -> Keys:
    """Load a node's keys, and create them on first use. Even a damaged file is never overwritten."""
    path = folder / "keys.json"
    if not path.exists():
        fresh = {"version": VERSION, "network": mesh.id} | {name: secrets.token_hex(32) for name in _NAMES}
        with suppress(FileExistsError):
            write_private(path, json.dumps(fresh, indent=2).encode(), replace=False)
    try:
        stored = json.loads(read_private(path))
        if stored["version"] > VERSION:
            raise MeshError(f"{path} is from a newer meshpeer. Upgrade to open it.")
        if stored["network"] != mesh.id:
            raise MeshError(f"{path} holds keys for {stored['network']}, which are refused on {mesh.id}.")
        node, wallet, authorizer = (bytes.fromhex(stored[name]) for name in _NAMES)
        return Keys(Identity(node), EvmKey(wallet), EvmKey(authorizer))
    except (ValueError, KeyError, TypeError):
        raise MeshError(f"{path} is damaged. Restore it from a backup.") from None
