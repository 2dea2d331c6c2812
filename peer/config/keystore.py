"""The buyer's wallet on disk: a standard encrypted keystore (Web3 Secret Storage, version 3).

The authorizer is derived from the wallet, so the keystore alone recovers every deposit. It is also kept
in the clear, so that a restarted agent goes on paying for its jobs before anyone has unlocked it.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from meshpeer.ledger.eip712 import EvmKey, keccak
from meshpeer.ledger.lazy_imports import eth_account
from meshpeer.peer.config.keys import read_private, write_private
from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.protocol.signed import Mesh

LEAST_PASSPHRASE = 8
FILE_BYTES = 65_536


class Stored(NamedTuple):
    address: str
    authorizer: EvmKey


def decrypt(keystore: bytes, passphrase: str) -> EvmKey:
    try:
        return EvmKey(bytes(eth_account().decrypt(json.loads(keystore), passphrase)))
    except (ValueError, LookupError, TypeError, AttributeError, NotImplementedError) as error:
        wrong = "MAC mismatch" in str(error)
        raise InputError(
            "The passphrase is wrong." if wrong else "That is not a version 3 keystore."
        ) from None


def parse_key(text: str) -> EvmKey:
    """Parse a private key in hex. No error repeats the text, since it may be most of a real key."""
    words = text.split()
    if len(words) >= 12 and all(word.isalpha() for word in words):
        raise InputError("That looks like a seed phrase. Export one account's private key, and import that.")
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{64})", text.strip().lower())
    if not match:
        raise InputError("That is neither a keystore nor a private key of 64 hex digits.")
    try:
        return EvmKey(bytes.fromhex(match[1]))
    except ValueError:
        raise InputError("That number is not a valid private key.") from None


class Keystore:
    def __init__(self, folder: Path, mesh: Mesh) -> None:
        self.path = folder / "wallet.json"
        self._authorizer_path = folder / "authorizer.key"
        self._mesh = mesh

    def save(self, key: EvmKey, passphrase: str) -> None:
        """Encrypt the key, and store it as the wallet. An existing wallet is never overwritten."""
        if len(passphrase) < LEAST_PASSPHRASE:
            raise InputError(f"A passphrase needs at least {LEAST_PASSPHRASE} characters.")
        encrypted = json.dumps(eth_account().encrypt(key.secret, passphrase), indent=2).encode()
        self.refuse_if_present()
        self._keep_authorizer(key)
        write_private(self.path, encrypted, replace=False)

    def refuse_if_present(self) -> None:
        if self.path.exists():
            raise InputError(
                f"This network has a wallet, in {self.path}. Use another MESHPEER_HOME for a second."
            )

    def _keep_authorizer(self, key: EvmKey) -> None:
        secret = keccak(b"meshpeer authorizer\0" + self._mesh.id.encode() + b"\0" + key.secret)
        write_private(self._authorizer_path, f"{key.address} {secret.hex()}\n".encode())

    def load(self) -> Stored | None:
        if not self.path.exists():
            return None
        try:
            address, secret = read_private(self._authorizer_path).decode().split()
            return Stored(address, EvmKey(bytes.fromhex(secret)))
        except (FileNotFoundError, ValueError):
            raise MeshError(
                f"{self._authorizer_path} is missing or damaged. Move {self.path.name} out of that folder, "
                "and give it to `meshctl wallet import`."
            ) from None

    def unlock(self, passphrase: str) -> EvmKey:
        key = decrypt(self.path.read_bytes(), passphrase)
        stored = self.load()
        if stored is None or key.address != stored.address:
            raise MeshError(f"{self.path} was replaced. Move it, and give it to `meshctl wallet import`.")
        return key


def read_passphrase(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig").partition("\n")[0]
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot read the passphrase in {path}: {getattr(error, 'strerror', 'not text')}."
        ) from None
