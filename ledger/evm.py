"""The chain, as x402's contracts and a token on real nodes."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from meshpeer.ledger import abi
from meshpeer.ledger.chain import ChainView, Claim, Gas, OnChain, Rejected
from meshpeer.ledger.database import Database
from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.outbox import Outbox
from meshpeer.ledger.rpc import Node, NodeRefused, Rpc, WrongChain
from meshpeer.ledger.vouchers import CHANNELS, COLLECTOR, token_domain
from meshpeer.protocol import limits
from meshpeer.protocol.leases import ChannelConfig, Deposit, Transfer
from meshpeer.protocol.money import DECIMALS
from meshpeer.protocol.signed import Token

MIGRATIONS = [["CREATE TABLE last_read (block INTEGER NOT NULL)", "INSERT INTO last_read VALUES (0)"]]

_VIEWS = abi.CHANNELS, abi.PENDING_WITHDRAWALS, abi.REFUND_NONCE
CHANNELS_IN_CALL = 21  # the devnet's multicall takes 64 views
LOG_BLOCKS = 100_000


class Access(NamedTuple):
    urls: Sequence[str]
    confirmations: int = 0
    max_fee_wei: int = 500 * 10**9


def vet(token: Token, node: Node) -> None:
    """Make sure that the node serves the chain, the contracts and the token that we expect."""
    if (chain_id := node.number("eth_chainId")) != token.chain_id:
        raise WrongChain(f"is chain {chain_id}, not {token.chain_id}")
    for name, address in (
        ("x402's channels", CHANNELS),
        ("x402's collector", COLLECTOR),
        ("the token", token.address),
    ):
        if node.call("eth_getCode", address, "latest") == "0x":
            raise WrongChain(f"lacks the contract of {name} at {address}")
    try:
        (domain,), (decimals,) = (
            node.view(token.address, view) for view in (abi.DOMAIN_SEPARATOR, abi.DECIMALS)
        )
    except Rejected:
        raise WrongChain(f"has no token with signed transfers (EIP-3009) at {token.address}") from None
    if domain != token_domain(token):
        raise WrongChain(
            f"has a token whose EIP-712 name and version are not {token.name!r}, {token.version!r}"
        )
    if decimals != DECIMALS:
        raise WrongChain(f"has a token of {decimals} decimals, where USDC has {DECIMALS}")


class EvmChain:
    def __init__(self, access: Access, token: Token, key: EvmKey, db: Database) -> None:
        self._rpc = Rpc(access.urls, access.confirmations, partial(vet, token))
        self._token = token
        self._db = db
        db.migrate("chain", MIGRATIONS)
        if access.confirmations:  # or after a restart a lagging node could erase deposits that we have seen
            self._rpc.confirmed = db.one("SELECT block FROM last_read")["block"]
        self._outbox = Outbox(db, self._rpc, token.chain_id, key, access.max_fee_wei)

    async def read(self, channels: Sequence[bytes]) -> ChainView:
        def now(node: Node) -> tuple[int, int]:
            head = self._rpc.head(node)
            block = head.confirmed
            return block, head.time_s if block == head.number else node.block_time_s(block)

        (block, time_s), seen = await self._rpc.run(now), dict[bytes, OnChain]()
        for at in range(0, len(channels), CHANNELS_IN_CALL):  # each alone, so that a rate limit undoes little
            seen |= await self._rpc.run(partial(_read_channels, channels[at : at + CHANNELS_IN_CALL], block))
        if self._rpc.confirmations:
            self._db.write("UPDATE last_read SET block = max(block, ?)", block)
        return ChainView(time_s, seen)

    async def _view(self, contract: str, function: abi.Function, *arguments: object) -> Any:
        return await self._rpc.run(
            lambda node: node.view(contract, function, *arguments, block=self._rpc.head(node).confirmed)
        )

    async def balance(self, address: str) -> int:
        return int((await self._view(self._token.address, abi.BALANCE_OF, address))[0])

    async def unsettled(self, receiver: str) -> int:
        claimed, settled = await self._view(CHANNELS, abi.RECEIVERS, receiver, self._token.address)
        return int(claimed - settled)

    async def opened_by(self, payer: str, since_s: int) -> list[ChannelConfig]:
        def span(node: Node) -> range:
            blocks = range(self._rpc.head(node).confirmed + 1)
            return blocks[bisect_left(blocks, since_s, key=node.block_time_s) :]

        def page(blocks: range, node: Node) -> tuple[int, list[ChannelConfig]]:
            """Each service caps the range in its own way, and has its own words for it."""
            while True:
                try:
                    wanted = {"address": CHANNELS, "topics": ["0x" + abi.CHANNEL_CREATED.hex()]}
                    logs = node.call(
                        "eth_getLogs", wanted | {"fromBlock": hex(blocks[0]), "toBlock": hex(blocks[-1])}
                    )
                    return len(blocks), [_config(bytes.fromhex(entry["data"][2:])) for entry in logs]
                except NodeRefused:
                    if not (blocks := blocks[: len(blocks) // 2]):
                        raise

        left, step, found = await self._rpc.run(span), LOG_BLOCKS, dict[ChannelConfig, None]()
        while left:
            step, configs = await self._rpc.run(partial(page, left[:step]))
            found |= dict.fromkeys(c for c in configs if (c.payer, c.token) == (payer, self._token.address))
            left = left[step:]
        return list(found)

    async def gas(self) -> Gas:
        return await self._outbox.gas()

    async def push_pending(self) -> None:
        await self._outbox.push_pending()

    async def catch_up(self) -> None:
        await self._outbox.catch_up()

    async def deposit(self, config: ChannelConfig, deposit: Deposit) -> str:
        proof = abi.encode(
            ("uint256", "uint256", "bytes32", "bytes"),
            *(deposit.valid_after_s, deposit.valid_before_s, deposit.salt, deposit.signature),
        )
        data = abi.DEPOSIT(abi.fields(config), deposit.amount, COLLECTOR, proof)
        return await self._outbox.send("deposit", CHANNELS, data, once=True)

    async def transfer(self, transfer: Transfer) -> str:
        # Only our own transaction counts. Hosts share payout addresses, so another's may have bought its job.
        return await self._outbox.send("payment", self._token.address, _transfer_call(transfer), once=True)

    def transferred(self, transfer: Transfer) -> str | None:
        return self._outbox.succeeded(self._token.address, _transfer_call(transfer))

    async def is_used(self, transfer: Transfer) -> bool:
        (used,) = await self._view(
            self._token.address, abi.AUTHORIZATION_STATE, transfer.payer, transfer.nonce
        )
        return bool(used)

    async def claim(self, rows: Sequence[Claim]) -> str:
        data = abi.CLAIM([((abi.fields(config), v.amount), v.signature, total) for config, v, total in rows])
        return await self._outbox.send("claim", CHANNELS, data)

    async def settle(self, receiver: str) -> str:
        return await self._outbox.send("payout", CHANNELS, abi.SETTLE(receiver, self._token.address))

    async def refund(self, config: ChannelConfig, amount: int) -> str:
        return await self._outbox.send("refund", CHANNELS, abi.REFUND(abi.fields(config), amount))

    async def begin_withdrawal(self, config: ChannelConfig, amount: int) -> str:
        return await self._outbox.send(
            "withdrawal", CHANNELS, abi.INITIATE_WITHDRAW(abi.fields(config), amount)
        )

    async def finish_withdrawal(self, config: ChannelConfig) -> str:
        return await self._outbox.send("withdrawal", CHANNELS, abi.FINALIZE_WITHDRAW(abi.fields(config)))


def _read_channels(channels: Sequence[bytes], block: int, node: Node) -> dict[bytes, OnChain]:
    calls = [view(channel) for channel in channels for view in _VIEWS]
    answers, seen = iter(node.view(CHANNELS, abi.MULTICALL, calls, block=block)[0]), {}
    for channel in channels:
        totals, (_, withdrawal_s), (refunds,) = [
            abi.decode(view.outputs, next(answers, b"")) for view in _VIEWS
        ]
        # Anyone can deposit any sum, and a huge one must not overflow our store.
        balance, claimed = (min(total, limits.AMOUNT) for total in totals)
        seen[channel] = OnChain(balance, claimed, withdrawal_s, refunds)
    return seen


def _config(data: bytes) -> ChannelConfig:
    return ChannelConfig(
        **dict(zip(ChannelConfig.model_fields, abi.decode((abi.CONFIG,), data)[0], strict=True))
    )


def _transfer_call(transfer: Transfer) -> bytes:
    *terms, signature = transfer.model_dump().values()
    return abi.TRANSFER_WITH_AUTHORIZATION(*terms, signature[64], signature[:32], signature[32:64])
