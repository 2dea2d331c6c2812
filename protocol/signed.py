"""Signed envelopes. A signature covers the network, the kind of statement and its exact bytes."""

from typing import Annotated

from pydantic import Field

from meshpeer.protocol import limits
from meshpeer.protocol.codec import Address, M, Model, Name, PeerId, digest, pack, unpack
from meshpeer.protocol.errors import PeerFault
from meshpeer.protocol.identity import Identity, signed_by

DEVNET = "devnet"

Signature = Annotated[bytes, Field(min_length=64, max_length=64)]


class Token(Model):
    chain_id: Annotated[int, Field(gt=0, lt=2**62)]
    address: Address
    name: str  # with `version`, the token's EIP-712 domain
    version: str


class Mesh(Model):
    """A network: a name, and a token on a chain. Without a token every lease is free."""

    name: Name
    token: Token | None = None

    @property
    def id(self) -> str:
        return f"{self.name}/{self.token.chain_id}/{self.token.address}" if self.token else self.name

    @property
    def is_devnet(self) -> bool:
        return self.name == DEVNET


class Signed(Model):
    signer: PeerId
    body: Annotated[bytes, Field(max_length=limits.SIGNED_BYTES)]
    signature: Signature

    @property
    def digest(self) -> bytes:
        return digest(self.signer.encode() + self.body)


def signing_bytes(mesh: Mesh, kind: str, body: bytes) -> bytes:
    return f"meshpeer/1\0{mesh.id}\0{kind}\0".encode() + body


def seal(mesh: Mesh, identity: Identity, statement: Model) -> Signed:
    """Sign a statement for this network."""
    body = pack(statement)
    signature = identity.sign(signing_bytes(mesh, type(statement).__name__.lower(), body))
    return Signed(signer=identity.id, body=body, signature=signature)


def unseal(mesh: Mesh, model: type[M], signed: Signed, signer: str) -> M:
    """Return the statement in an envelope. Raise PeerFault unless `signer` signed it for this network."""
    kind = model.__name__.lower()
    if signed.signer != signer:
        raise PeerFault(f"the {kind} is signed by the wrong peer")
    if not signed_by(signer, signing_bytes(mesh, kind, signed.body), signed.signature):
        raise PeerFault(f"the {kind}'s signature is forged, or made for another network")
    return unpack(model, signed.body)
