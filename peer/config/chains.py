"""Working out a network's chain from its name or from a node."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from meshpeer.ledger.chain import Rejected
from meshpeer.ledger.contracts.interfaces import TOKEN_ABI
from meshpeer.ledger.evm import vet
from meshpeer.ledger.rpc import Node, Rpc, WrongChain
from meshpeer.peer.config.chain_ids import DEVELOPMENT_CHAINS
from meshpeer.peer.config.field_types import evm_address, rpc_url
from meshpeer.peer.config.settings import ChainSettings
from meshpeer.peer.config.settings_file import check
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.text import did_you_mean

PLAY_TOKEN = "0x" + "05dc" * 10


class Known(NamedTuple):
    chain_id: int
    rpc_url: str
    token: str  # USDC, as x402 lists it
    token_name: str


KNOWN = {
    "base": Known(8453, "https://mainnet.base.org", "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913", "USD Coin"),
    "base-sepolia": Known(
        84532, "https://sepolia.base.org", "0x036CbD53842c5426634e7929541eC2318f3dCF7e", "USDC"
    ),
}
BASE = {"confirmations": 5, "max_fee_gwei": 5}
OTHER_CONFIRMATIONS = 12


def _known(name: str) -> Known:
    spelled = name.strip().lower().replace("_", "-").replace(" ", "-")
    if spelled not in KNOWN:
        hint = did_you_mean(spelled, KNOWN) or f" Give {' or '.join(KNOWN)}; or any other by --rpc URL."
        raise InputError(f"There is no chain named {name!r:.40}.{hint}")
    return KNOWN[spelled]


def describe_chain(name: str | None, urls: Sequence[str], token: str | None) -> ChainSettings:
    """Build a chain's settings from the first RPC node that answers. `check_chain` verifies them."""
    named = _known(name) if name else None
    if named and not urls:
        urls = [named.rpc_url]
    urls = [rpc_url(url) for url in urls]
    if token:
        token = evm_address(token)

    def ask(node: Node) -> dict[str, Any]:
        chain_id = named.chain_id if named else node.number("eth_chainId")
        known = next((chain for chain in KNOWN.values() if chain.chain_id == chain_id), None)
        fields: dict[str, Any] = {"chain_id": chain_id, "token_version": "2"}
        if chain_id in DEVELOPMENT_CHAINS:
            genesis = node.call("eth_getBlockByNumber", "0x0", False)["hash"]
            fields |= {"genesis": genesis, "token": PLAY_TOKEN, "token_name": "Devnet USDC"}
        elif known:
            fields |= BASE | {"token": known.token, "token_name": known.token_name}
        else:
            fields["confirmations"] = OTHER_CONFIRMATIONS
        if token:
            fields |= _token_fields(node, token)
        return fields

    fields = Rpc(urls).attempt(ask)
    if "token" not in fields:
        raise InputError(f"USDC's address on chain {fields['chain_id']} is not known. Give it with --token.")
    return check(ChainSettings, fields | {"rpc_url": urls[0], "fallback_urls": urls[1:]})


def _token_fields(node: Node, address: str) -> dict[str, str]:
    try:
        (name,) = node.view(TOKEN_ABI, address, "name")
        (version,) = node.view(TOKEN_ABI, address, "version")
    except (Rejected, ValueError):
        raise WrongChain(f"has no token with signed transfers (EIP-3009) at {address}") from None
    return {"token": address, "token_name": name, "token_version": version}


def check_chain(chain: ChainSettings) -> None:
    """Verify each of the chain's RPC nodes. Otherwise a wrong fallback would show only when it is needed."""
    for url in chain.access.urls:
        Rpc([url]).attempt(partial(vet, chain.asset))
