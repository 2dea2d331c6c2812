"""Setting up a development chain: our contracts at x402's addresses, gas and play money."""

import os
from urllib.parse import urlsplit

from meshpeer.ledger.contracts import compiled
from meshpeer.ledger.eip712 import EvmKey, checksummed
from meshpeer.ledger.evm import Node
from meshpeer.ledger.vouchers import CHANNELS, COLLECTOR
from meshpeer.peer.settings import ChainSettings, check
from meshpeer.protocol.errors import ChainError, InputError

TOKEN = checksummed("0x" + "05dc" * 10)
ADDRESSES = {"channels": CHANNELS, "collector": COLLECTOR, "token": TOKEN}


class DevChain:
    def __init__(self, url: str) -> None:
        if urlsplit(url).scheme not in ("http", "https"):
            raise InputError(f"{url!r} is not an RPC URL. It should look like http://127.0.0.1:8545.")
        self.url = url
        self.node = Node(url)

    def command(self, method: str, *params: object) -> None:
        if "error" in self.node.attempt(lambda: self.node.web3.provider.make_request(method, params)):
            raise ChainError(f"The node refused {method}. It must be a development node, such as anvil.")

    def settings(self) -> ChainSettings:
        """Refuses a chain with real money on it."""
        eth = self.node.web3.eth
        chain_id, genesis = self.node.attempt(lambda: (eth.chain_id, eth.get_block(0)["hash"].to_0x_hex()))
        fields = {"rpc_url": self.url, "chain_id": chain_id, "genesis": genesis, "token": TOKEN}
        return check(ChainSettings, fields | {"token_name": "Devnet USDC", "token_version": "2"})

    def _code(self, address: str) -> bytes:
        return bytes(self.node.attempt(lambda: self.node.web3.eth.get_code(address)))

    def install(self) -> None:
        """Contracts that are already there stay."""
        for name, address in ADDRESSES.items():
            if not self._code(address):
                self.command("anvil_setCode", address, compiled(name)["code"])

    def give_gas(self, address: str) -> None:
        self.command("anvil_setBalance", address, hex(100 * 10**18))

    def balance(self, address: str) -> int:
        return int(
            self.node.attempt(self.node.functions("token", TOKEN).balanceOf(checksummed(address)).call)
        )

    def mint(self, address: str, amount: int) -> None:
        minter = EvmKey(os.urandom(32))
        self.give_gas(minter.address)
        call = self.node.functions("token", TOKEN).mint(checksummed(address), amount)
        self.node.attempt(lambda: self.node.transact(minter, call))
