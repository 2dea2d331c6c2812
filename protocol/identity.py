"""A node's identity is an Ed25519 key. Its id is the libp2p peer id, which contains the public key."""

from functools import lru_cache

import base58
from blake3 import blake3
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

# An identity multihash around libp2p's protobuf for a 32-byte Ed25519 key.
_ID_PREFIX = bytes.fromhex("002408011220")


class Identity:
    def __init__(self, seed: bytes) -> None:
        self.seed = seed
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.id = base58.b58encode(_ID_PREFIX + self._key.public_key().public_bytes_raw()).decode()

    def sign(self, data: bytes) -> bytes:
        return self._key.sign(data)

    def proxy_identity(self, payer: str) -> "Identity":
        """Derive an identity for a buyer that has only a payment address.

        It is derived from our secret seed. Otherwise anyone could take over that buyer's leases.
        """
        return Identity(blake3(b"stand-in\0" + payer.lower().encode(), key=self.seed).digest())


@lru_cache(maxsize=4096)
def _public_key(peer: str) -> Ed25519PublicKey:
    raw = base58.b58decode(peer)
    if not raw.startswith(_ID_PREFIX):
        raise ValueError("not an Ed25519 peer id")
    return Ed25519PublicKey.from_public_bytes(raw[len(_ID_PREFIX) :])


def is_peer_id(text: str) -> bool:
    try:
        _public_key(text)
    except ValueError:
        return False
    return True


def signed_by(peer: str, data: bytes, signature: bytes) -> bool:
    try:
        _public_key(peer).verify(signature, data)
    except (InvalidSignature, ValueError):
        return False
    return True
