"""One word that holds all that a newcomer needs to join a network."""

import base64
import re
import zlib
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from meshpeer.peer.config.chain_ids import DEVELOPMENT_CHAINS
from meshpeer.peer.config.chains import KNOWN, PLAY_TOKEN
from meshpeer.peer.config.settings import NetworkSettings
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import is_loopback, is_public
from meshpeer.protocol.codec import Address, Model, Name, PeerId, pack, unpack
from meshpeer.protocol.errors import InputError, PeerFault
from meshpeer.protocol.records import Contact

PREFIX = "meshpeer:"
UNPACKED_BYTES = 128 * limits.KIB
ADDRESSES_OF_PEER = 4


class Invitation(Model):
    name: Name
    peers: Annotated[tuple[str, ...], Field(max_length=32)]
    chain_id: int | None = None
    token: Address | None = None
    rpc_url: str | None = None  # of a development chain only: another's may hold an API key
    members: tuple[PeerId, ...] = ()

    def chain_options(
        self, chain: str | None, rpc: tuple[str, ...], token: str | None
    ) -> tuple[str | None, tuple[str, ...], str | None]:
        """The user's own, filled in. Real money is never left to a node that the inviter chose."""
        if self.chain_id is None:
            return chain, rpc, token
        name, known = next(((n, k) for n, k in KNOWN.items() if k.chain_id == self.chain_id), (None, None))
        if self.rpc_url and self.chain_id in DEVELOPMENT_CHAINS and _holds_no_secret(self.rpc_url):
            rpc = rpc or (self.rpc_url,)
        if not (name or rpc):
            raise InputError(f"That network pays on chain {self.chain_id}. Add a node of it: --rpc URL.")
        usual = (known.token if known else PLAY_TOKEN).lower()
        return chain or name, rpc, token or (None if self.token == usual else self.token)


def invite(network: NetworkSettings, contacts: Sequence[Contact]) -> str:
    """A host's private addresses are given only if it has no others."""
    peers = tuple(
        f"{addr}/p2p/{peer}"
        for peer, addrs in contacts
        for addr in (list(filter(is_public, addrs)) or addrs)[:ADDRESSES_OF_PEER]
    )
    chain = network.chain
    invitation = Invitation(
        name=network.name,
        peers=peers,
        chain_id=chain.chain_id if chain else None,
        token=chain.token if chain else None,
        rpc_url=chain.rpc_url if chain and chain.is_play and _can_be_shared(chain.rpc_url, peers) else None,
        members=tuple(dict.fromkeys([contacts[0].peer, *network.members])) if network.members else (),
    )
    return PREFIX + base64.urlsafe_b64encode(zlib.compress(pack(invitation), 9)).decode().rstrip("=")


def _can_be_shared(url: str, peers: Sequence[str]) -> bool:
    """A node on this machine's loopback is no use on another."""
    here = re.match(r"http://(localhost|127\.|\[::1\])", url)
    return _holds_no_secret(url) and (
        not here or all(is_loopback(peer.partition("/p2p/")[0]) for peer in peers)
    )


def _holds_no_secret(url: str) -> bool:
    return re.fullmatch(r"http://[\w.:\[\]-]+/?", url) is not None


def read_invitation(text: str) -> Invitation | None:
    """None if it is not meant as one. Mail and chat may have wrapped it, or put quotes around it."""
    word = re.sub(
        rf"^.*{PREFIX}", "", bare := "".join(text.split()).strip("'\"`<>()[].,"), flags=re.IGNORECASE
    )
    if word == bare and not word.startswith("eN"):  # a double click may have left the prefix behind
        return None
    try:
        unpacking = zlib.decompressobj()
        data = unpacking.decompress(base64.urlsafe_b64decode(word + "==="), UNPACKED_BYTES)
        if unpacking.eof:
            return unpack(Invitation, data)
    except (ValueError, zlib.error, PeerFault):
        pass
    raise InputError("That invitation is damaged or cut short. Copy all of it from `meshpeer status`.")
