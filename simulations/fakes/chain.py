"""One sender's connection to the simulated contracts."""

from collections.abc import Callable, Sequence
from functools import partial

import trio

from meshpeer.ledger.chain import (
    PAUSED,
    ChainDown,
    ChainView,
    Claim,
    Gas,
    LacksGas,
    OnChain,
    Openings,
    Unsuccessful,
    blocked_text,
)
from meshpeer.ledger.eip712 import checksummed
from meshpeer.protocol import limits
from meshpeer.protocol.leases import ChannelConfig, Deposit, Transfer
from meshpeer.simulations.fakes.contracts import GAS_PRICE_WEI, TRANSACTION_GAS, Effect, Sent, SimContracts

PLENTY_WEI = 10**20


class SimChain:
    """A node's view of the chain. Its transactions are mined even if the node then dies."""

    def __init__(self, contracts: SimContracts, sender: str) -> None:
        self.reachable = True
        self._contracts = contracts
        self._sender = sender

    async def _reach(self) -> SimContracts:
        await trio.lowlevel.checkpoint()
        self._contracts.mine()
        if not (self.reachable and self._contracts.reachable):
            raise ChainDown("The chain does not answer.")
        return self._contracts

    async def read(self, channels: Sequence[bytes]) -> ChainView:
        contracts = await self._reach()
        return ChainView(
            contracts.time_s, {channel: contracts.channels.get(channel, OnChain()) for channel in channels}
        )

    async def balance(self, address: str) -> int:
        return (await self._reach()).balances[address]

    async def unsettled(self, receiver: str) -> int:
        return (await self._reach()).unsettled[receiver]

    async def openings(self, before_block: int | None) -> Openings:
        return Openings(list((await self._reach()).opened), 0, 0)

    async def token_block(self, address: str) -> str | None:
        contracts = await self._reach()
        if address in contracts.blacklisted:
            return blocked_text(address)
        return PAUSED if contracts.paused else None

    async def refuses_signatures_of(self, config: ChannelConfig, deposit: Deposit) -> bool:
        return False  # no simulated wallet has code

    async def send_all_gas(self, to: str) -> int:
        await self.catch_up()
        wei = self._contracts.wei
        sent_wei = wei.get(self._sender, PLENTY_WEI)
        wei[self._sender], wei[to] = 0, wei.get(to, 0) + sent_wei
        return sent_wei

    async def gas(self) -> Gas:
        return Gas(self._sender, (await self._reach()).wei.get(self._sender, PLENTY_WEI), GAS_PRICE_WEI)

    async def push_pending(self) -> None:
        await self._reach()

    async def catch_up(self) -> None:
        contracts = await self._reach()
        ours = [sent for sent in contracts.waiting if sent.sender == self._sender]
        for sent in ours:
            await self._wait(sent)

    async def _wait(self, sent: Sent) -> None:
        with trio.move_on_after(limits.CHAIN_S):
            while True:
                await trio.sleep_until(sent.due_at)  # a stall or a reorganisation can delay this
                while not (self.reachable and self._contracts.reachable):
                    await trio.sleep(2)
                self._contracts.mine()
                if sent.done:
                    return
                await trio.sleep(0 if sent.due_at > trio.current_time() else 0.1)
        raise Unsuccessful("A transaction is unconfirmed. It stays queued.")

    async def _send(self, call: Callable[[], Effect], once: object = None) -> str:
        """Send a transaction, and wait for it. Calls with the same `once` key share one transaction."""
        contracts = await self._reach()
        sent = contracts.once.get((self._sender, once)) if once else None
        if sent is None or (sent.done and not sent.mined):
            call()  # a dry run, which raises if the contract would refuse
            if contracts.wei.get(self._sender, PLENTY_WEI) < TRANSACTION_GAS * GAS_PRICE_WEI:
                raise LacksGas(
                    f"It needs gas, and {checksummed(self._sender)} has too little. Send ETH there."
                )
            sent = contracts.once[self._sender, once] = contracts.send(self._sender, call)
        await self._wait(sent)
        if sent.mined is None:
            raise Unsuccessful("The transaction was reverted.")
        return sent.mined

    async def deposit(self, config: ChannelConfig, deposit: Deposit) -> str:
        return await self._send(partial(self._contracts.deposit, config, deposit), (config, deposit))

    async def transfer(self, transfer: Transfer) -> str:
        return await self._send(partial(self._contracts.transfer, transfer), transfer)

    def transferred(self, transfer: Transfer) -> str | None:
        sent = self._contracts.once.get((self._sender, transfer))
        return sent.mined if sent else None

    async def is_used(self, transfer: Transfer) -> bool:
        return (await self._reach()).is_used(transfer)

    async def claim(self, rows: Sequence[Claim]) -> str:
        return await self._send(partial(self._contracts.claim, self._sender, rows))

    async def settle(self, receiver: str) -> str:
        return await self._send(partial(self._contracts.settle, receiver))

    async def refund(self, config: ChannelConfig, amount: int) -> str:
        return await self._send(partial(self._contracts.refund, self._sender, config, amount))

    async def begin_withdrawal(self, config: ChannelConfig, amount: int) -> str:
        return await self._send(partial(self._contracts.begin_withdrawal, self._sender, config, amount))

    async def finish_withdrawal(self, config: ChannelConfig) -> str:
        return await self._send(partial(self._contracts.finish_withdrawal, self._sender, config))
