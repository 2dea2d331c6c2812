"""The chain, through a node's JSON-RPC."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import trio

from meshpeer.ledger.chain import OnChain
from meshpeer.ledger.contracts import compiled
from meshpeer.ledger.eip712 import EvmKey, checksummed
from meshpeer.ledger.vouchers import CHANNELS, COLLECTOR, token_domain
from meshpeer.protocol import limits
from meshpeer.protocol.deals import ChannelConfig, Deposit, Voucher
from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.signed import Token
from meshpeer.protocol.text import printable

T = TypeVar("T")

RECURSION_LIMIT = 1000
RPC_TIMEOUT_S = 15
MINED_WITHIN_S = 60


class Node:
    """A blocking connection. web3 takes over a second to import, so that waits for the first call."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._host = urlsplit(url).netloc.rpartition("@")[2]  # the rest of a URL often holds an API key
        self._contracts: dict[str, Any] = {}

    @cached_property
    def web3(self) -> Any:
        from web3 import HTTPProvider, Web3

        # Importing py_ecc raises the limit so high that deeply nested JSON would crash the interpreter.
        sys.setrecursionlimit(RECURSION_LIMIT)
        options: dict[str, Any] = {"timeout": RPC_TIMEOUT_S}
        if urlsplit(self._url).hostname in ("127.0.0.1", "localhost", "::1"):
            options["proxies"] = {"http": "", "all": ""}
        provider = HTTPProvider(self._url, request_kwargs=options, exception_retry_configuration=None)
        provider.global_ccip_read_enabled = False  # or a contract could make us fetch any URL
        return Web3(provider, middleware=[])

    def functions(self, name: str, address: str) -> Any:
        if address not in self._contracts:
            self._contracts[address] = self.web3.eth.contract(checksummed(address), abi=compiled(name)["abi"])
        return self._contracts[address].functions

    def attempt(self, work: Callable[[], T]) -> T:
        from web3.exceptions import Web3Exception

        try:
            return work()
        except OSError:
            raise ChainError(f"The chain at {self._host} does not answer. Is its node running?") from None
        except (Web3Exception, ValueError, RecursionError) as error:
            said = printable(str(getattr(error, "message", None) or error)[:200])
            raise ChainError(f"The chain at {self._host} refused: {said}") from None

    def transact(self, key: EvmKey, call: Any) -> None:
        """Estimating the gas also tries the call, so one that would revert costs nothing."""
        eth, sender = self.web3.eth, checksummed(key.address)
        fields = {"from": sender, "nonce": eth.get_transaction_count(sender, "pending")}
        signed = eth.account.sign_transaction(call.build_transaction(fields), key.secret)
        sent = eth.send_raw_transaction(signed.raw_transaction)
        if eth.wait_for_transaction_receipt(sent, MINED_WITHIN_S)["status"] != 1:
            raise ChainError(f"Transaction {sent.to_0x_hex()} was reverted.")


class EvmChain:
    def __init__(self, rpc_url: str, token: Token, key: EvmKey) -> None:
        self._node = Node(rpc_url)
        self._token = token
        self._key = key
        self._sending = threading.Lock()  # two transactions at once would take the same nonce

    async def _run(self, work: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(self._node.attempt, work, abandon_on_cancel=True)

    async def _send(self, name: str, *arguments: object) -> None:
        def send() -> None:
            with self._sending:
                self._node.transact(self._key, self._channels[name](*arguments))

        await self._run(send)

    @property
    def _channels(self) -> Any:
        return self._node.functions("channels", CHANNELS)

    @property
    def _erc20(self) -> Any:
        return self._node.functions("token", self._token.address)

    async def check(self) -> None:
        """Make sure that the node serves the chain, the contracts and the token that we expect."""

        def check() -> None:
            eth = self._node.web3.eth
            if eth.chain_id != self._token.chain_id:
                raise ChainError(f"The RPC node is on chain {eth.chain_id}, not {self._token.chain_id}.")
            if not all(eth.get_code(checksummed(at)) for at in (CHANNELS, COLLECTOR, self._token.address)):
                raise ChainError("The chain lacks the token or x402's channel contracts.")
            if self._erc20.DOMAIN_SEPARATOR().call() != token_domain(self._token):
                raise ChainError("The token's EIP-712 name or version is not the one in the settings.")

        await self._run(check)

    async def gas_wei(self) -> int:
        return await self._run(lambda: int(self._node.web3.eth.get_balance(checksummed(self._key.address))))

    async def time_s(self) -> int:
        block = await self._run(lambda: self._node.web3.eth.get_block("latest"))
        return max(int(block["timestamp"]), int(time.time()))  # an idle development chain mines no blocks

    async def balance(self, address: str) -> int:
        return await self._run(lambda: int(self._erc20.balanceOf(checksummed(address)).call()))

    async def channel(self, channel: bytes) -> OnChain:
        def read() -> OnChain:
            # Anyone can deposit any sum, and a huge one must not overflow our store.
            balance, claimed = (min(n, limits.AMOUNT) for n in self._channels.channels(channel).call())
            return OnChain(balance, claimed, self._channels.pendingWithdrawals(channel).call()[1] != 0)

        return await self._run(read)

    async def unsettled(self, receiver: str) -> int:
        owner = checksummed(receiver), checksummed(self._token.address)
        claimed, settled = await self._run(lambda: self._channels.receivers(*owner).call())
        return int(claimed - settled)

    async def deposit(self, config: ChannelConfig, deposit: Deposit) -> None:
        types = ["uint256", "uint256", "bytes32", "bytes"]
        values = [0, deposit.valid_before_s, deposit.salt, deposit.signature]
        data = await self._run(lambda: self._node.web3.codec.encode(types, values))
        await self._send("deposit", as_tuple(config), deposit.amount, COLLECTOR, data)

    async def claim(self, rows: Sequence[tuple[ChannelConfig, Voucher]]) -> None:
        await self._send("claim", [((as_tuple(c), v.amount), v.signature, v.amount) for c, v in rows])

    async def settle(self, receiver: str) -> None:
        await self._send("settle", checksummed(receiver), checksummed(self._token.address))

    async def refund(self, config: ChannelConfig, amount: int) -> None:
        await self._send("refund", as_tuple(config), amount)


def as_tuple(config: ChannelConfig) -> tuple[object, ...]:
    return tuple(checksummed(v) if isinstance(v, str) else v for v in config.model_dump().values())
