"""Ethereum keys, and just enough EIP-712 for structs of fixed-size fields.

A general encoder parses the types again for each signature, which costs several times the signature.
"""

from functools import lru_cache

from coincurve import PrivateKey, PublicKey
from Crypto.Hash import keccak as _keccak

_HALF_ORDER = 0x7FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF5D576E7357A4501DDFE92F46681B20A0

Word = bytes | int | str  # bytes32, an unsigned integer, or an address


def keccak(data: bytes) -> bytes:
    return _keccak.new(data=data, digest_bits=256).digest()


def hash_words(*words: Word) -> bytes:
    """Hash the values, each encoded in 32 bytes."""
    return keccak(b"".join(map(_encode, words)))


def _encode(word: Word) -> bytes:
    if isinstance(word, bytes):
        return word
    if isinstance(word, int):
        return word.to_bytes(32)
    return int(word, 16).to_bytes(32)


@lru_cache(maxsize=16)
def domain(name: str, version: str, chain_id: int, contract: str) -> bytes:
    """Return the EIP-712 domain separator."""
    kind = keccak(b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)")
    return hash_words(kind, keccak(name.encode()), keccak(version.encode()), chain_id, contract)


def typed_digest(separator: bytes, type_hash: bytes, *fields: Word) -> bytes:
    return keccak(b"\x19\x01" + separator + hash_words(type_hash, *fields))


def checksummed(address: str) -> str:
    """Return the address in the mixed-case spelling of EIP-55."""
    digits = address[2:].lower()
    marks = keccak(digits.encode()).hex()
    return "0x" + "".join(d.upper() if mark >= "8" else d for d, mark in zip(digits, marks, strict=False))


@lru_cache(maxsize=4096)
def _address(public_key: bytes) -> str:
    return "0x" + keccak(public_key[1:])[12:].hex()


class EvmKey:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._key = PrivateKey(secret)
        self.address = _address(self._key.public_key.format(compressed=False))

    def sign(self, digest: bytes) -> bytes:
        signature = self._key.sign_recoverable(digest, hasher=None)
        return signature[:64] + bytes([signature[64] + 27])


def recover(digest: bytes, signature: bytes) -> str | None:
    """Return the signer's address, or None if the contracts would not accept the signature.

    The contracts refuse a high `s`, which coincurve accepts.
    """
    if (
        len(signature) != 65
        or signature[64] not in (27, 28)
        or int.from_bytes(signature[32:64]) > _HALF_ORDER
    ):
        return None
    try:
        key = PublicKey.from_signature_and_message(signature[:64] + bytes([signature[64] - 27]), digest, None)
    except ValueError:
        return None
    return _address(key.format(compressed=False))
