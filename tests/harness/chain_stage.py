"""A payer, a host and a stranger on some chain, with one channel between the first two."""

import os
from contextlib import asynccontextmanager
from functools import partial

from meshpeer.ledger.chain import Claim
from meshpeer.ledger.contracts.interfaces import TOKEN_ABI
from meshpeer.ledger.database import Database
from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.evm import Access, EvmChain
from meshpeer.ledger.vouchers import channel_id, sign_deposit, sign_voucher, transfer_digest
from meshpeer.protocol.leases import ChannelConfig, Transfer
from meshpeer.simulations.fakes.chain import SimChain
from meshpeer.simulations.fakes.contracts import SimContracts
from meshpeer.simulations.simulator import TOKEN

REAL = ["embedded", "anvil"] + ["given_node"] * ("MESHPEER_TEST_RPC" in os.environ)


class Stage:
    def __init__(self, dev=None, money=1000):
        self.dev = dev
        self.payer, self.agent, self.cold, self.hot, self.other = (EvmKey(os.urandom(32)) for _ in range(5))
        if dev:
            self.token = dev.settings().asset
            dev.install()
            dev.top_up(self.payer.address, money)
            for key in (self.hot, self.other, self.agent):  # the payer never holds gas
                dev.give_gas(key.address)
        else:
            self.token, self.contracts = TOKEN, SimContracts(TOKEN, block_s=0)
            self.contracts.balances[self.payer.address] = money
        self.chain, self.strangers, self.buyers = map(self.connect, (self.hot, self.other, self.agent))
        self.config = self.new_config()

    def connect(self, key, db=None, urls=None, **access):
        if self.dev is None:
            return SimChain(self.contracts, key.address)
        return EvmChain(Access(urls or [self.dev.url], **access), self.token, key, db or Database(":memory:"))

    def new_config(self):
        return ChannelConfig(
            payer=self.payer.address,
            payer_authorizer=self.agent.address,
            receiver=self.cold.address,
            receiver_authorizer=self.hot.address,
            token=self.token.address,
            withdraw_delay=900,
            salt=os.urandom(32),
        )

    def id(self, config=None):
        return channel_id(self.token.chain_id, config or self.config)

    def row(self, amount, key=None, config=None, total=None):
        voucher = sign_voucher(self.token.chain_id, key or self.agent, self.id(config), amount)
        return Claim(config or self.config, voucher, amount if total is None else total)

    async def seen(self, chain=None):
        return (await (chain or self.chain).read([self.id()])).channels[self.id()]

    async def now_s(self):
        return (await self.strangers.read([])).time_s

    async def authorize(self, amount, key=None, for_s=3600, config=None):
        until_s = await self.now_s() + for_s
        return sign_deposit(
            self.token, key or self.payer, config or self.config, amount, until_s, os.urandom(32)
        )

    async def transfer(self, amount, **changes):
        fields = {
            "payer": self.payer.address,
            "receiver": self.cold.address,
            "nonce": os.urandom(32),
        } | changes
        window = {"valid_after_s": 0, "valid_before_s": await self.now_s() + 3600}
        blank = Transfer(amount=amount, signature=bytes(65), **fields, **window)
        return blank.model_copy(update={"signature": self.payer.sign(transfer_digest(self.token, blank))})

    @asynccontextmanager
    async def blocked(self, function):
        """Pause the token, or block the payout address, as USDC's issuer can."""

        async def set_to(value):
            if self.dev:
                arguments = (value,) if function == "setPaused" else (self.cold.address, value)
                build = partial(TOKEN_ABI.encode_call, function, *arguments)
                await self.strangers._outbox.send("call", self.token.address, build)
            elif function == "setPaused":
                self.contracts.paused = value
            else:
                self.contracts.blacklisted = {self.cold.address} if value else set()

        await set_to(True)
        try:
            yield
        finally:
            await set_to(False)

    def jump(self, seconds):
        if self.dev:
            self.dev.call("evm_increaseTime", seconds)
            self.dev.call("evm_mine")
        else:
            self.contracts.clock.skew_ms += seconds * 1000
