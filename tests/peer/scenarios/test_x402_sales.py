"""Buyers over HTTP who try to get more than they pay for, on the virtual clock."""

from contextlib import suppress

import pytest
import trio
from scenes import PRICE, market, run, scene

from meshpeer.ledger.chain import OnChain
from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.vouchers import channel_id, sign_deposit, sign_voucher, transfer_digest
from meshpeer.peer.provider.payments.x402_sales import ByChannel, Declined, Order, X402Sales
from meshpeer.protocol.errors import MeshError, Refused
from meshpeer.protocol.leases import ChannelConfig, Transfer
from meshpeer.protocol.records import Need
from meshpeer.simulations.fakes.chain import SimChain
from meshpeer.simulations.simulator import TOKEN

THIEF = EvmKey(b"t" * 32)


class Client:
    """It has the wallet of the scene's buyer."""

    async def open(self, sim, **policy):
        self.buyer, self.host = await market(sim, **policy)
        self.sim, self.key, self.channels = sim, self.buyer.wallet, self.host.role.channels
        self.host.runtime.name, self.x402_sales = "container", X402Sales(self.host.role, self.channels)
        self.host.role.policy.allow = frozenset()
        return self

    def config(self, authorizer=None, salt=0):
        terms = self.channels.terms
        return ChannelConfig(
            payer=self.key.address,
            payer_authorizer=(authorizer or self.key).address,
            receiver=terms.receiver,
            receiver_authorizer=terms.authorizer,
            token=TOKEN.address,
            withdraw_delay=terms.withdraw_delay_s,
            salt=salt.to_bytes(32),
        )

    def voucher(self, total, deposit=0, signer=None, salt=0):
        config, fresh = self.config(signer, salt), self.buyer.clock.random(32)
        signed = sign_voucher(TOKEN.chain_id, signer or self.key, channel_id(TOKEN.chain_id, config), total)
        return ByChannel(
            config, signed, sign_deposit(TOKEN, self.key, config, deposit, 2**40, fresh) if deposit else None
        )

    def transfer(self, amount):
        terms = {"payer": self.key.address, "receiver": self.channels.terms.receiver, "amount": amount}
        window = {"valid_after_s": 0, "valid_before_s": 2**40, "nonce": self.buyer.clock.random(32)}
        blank = Transfer(**terms, **window, signature=bytes(65))
        return blank.model_copy(update={"signature": self.key.sign(transfer_digest(TOKEN, blank))})

    def put_in(self, config, amount):
        """At its own cost, as by a collector of its own."""
        channels, channel = self.sim.contracts.channels, channel_id(TOKEN.chain_id, config)
        state = channels.get(channel, OnChain())
        channels[channel] = state._replace(balance=state.balance + amount)
        self.sim.contracts.balances[self.key.address] -= amount

    async def buy(self, payment, ms=1000):
        sold = await self.x402_sales.sell(
            Order(["echo"], {}, None, None, Need(), ms, b"order", None), payment
        )
        await trio.sleep(0.1)
        return sold


@scene
async def test_a_channel_in_anothers_name_buys_nothing(sim):
    client = await Client().open(sim)
    client.put_in(client.config(THIEF), PRICE)
    with pytest.raises(Declined, match="channel_not_found"):
        await client.buy(client.voucher(1000, signer=THIEF))
    assert client.host.runtime.jobs == []
    await client.buy(client.voucher(1000, 5000, THIEF))  # now the payer has chosen that authorizer
    await client.buy(client.voucher(2000, signer=THIEF))


@scene
async def test_a_refund_does_not_reopen_a_channel_that_is_being_withdrawn(sim):
    client = await Client().open(sim, withdraw_delay_s=900)
    await client.buy(client.voucher(1000, PRICE))
    await SimChain(sim.contracts, client.key.address).begin_withdrawal(client.config(), PRICE // 2)
    await trio.sleep(1000)
    await client.x402_sales.refund(client.voucher(1000), 1)
    with pytest.raises(Declined, match="busy"):
        await client.buy(client.voucher(2000))


@scene
async def test_small_exact_payments_are_rationed_even_for_a_good_customer(sim):
    client = await Client().open(sim)
    await client.buy(client.voucher(1_000_000, PRICE), 1_000_000)
    for _ in range(20):
        await client.buy(client.transfer(60_000), 60_000)
    for _ in range(20):
        with suppress(Refused):
            await client.buy(client.transfer(1000))
    assert sim.contracts.transactions.count("transfer 1000") == 9


@scene
async def test_dust_buys_no_refunds_no_gas_reserve_and_few_readings(sim):
    client = await Client().open(sim, idle_refund_ms=30_000)
    await client.buy(client.voucher(1000, 5000))
    for _ in range(5):
        await trio.sleep(610)
        client.put_in(client.config(), 1)
        with suppress(Declined):
            await client.buy(client.voucher(999_999))
    assert sum(tx.startswith("refund") for tx in sim.contracts.transactions) == 1
    errors = []
    for salt in range(1, 100):
        client.put_in(client.config(salt=salt), 1)
        with pytest.raises(MeshError) as error:
            await client.buy(client.voucher(1000, salt=salt))
        errors.append(error.type)
    assert (errors.count(Declined) <= 30, len(client.host.role.ledger.accounts)) == (True, 1)
    assert (await run(client.buyer, "echo hi")).state == "succeeded"


@pytest.mark.parametrize("fault", ["crash", "refusal"])
@scene
async def test_money_that_was_taken_for_a_job_that_never_started_still_buys_it(sim, fault):
    client = await Client().open(sim)
    payment, host = client.transfer(60_000), client.host
    if fault == "crash":
        host.nursery.start_soon(client.buy, payment, 60_000)
        await trio.sleep(1)
        await host.db.flush()  # as the real queue does before it sends
        await host.crash()
        await host.start()
        host.role.policy.allow = frozenset()
        client.x402_sales = X402Sales(host.role, host.role.channels)
        host.nursery.start_soon(client.x402_sales.run)
        await trio.sleep(5)
    else:
        sim.nursery.start_soon(leave_soon, host.role.bidding)
        assert (await client.buy(payment, 60_000)).paid
        host.role.bidding.leaving = False
    assert (host.role.ledger.books.outside_channels, host.runtime.jobs) == (60_000, [])
    await client.buy(payment, 60_000)
    with pytest.raises(Declined, match="already_used"):
        await client.buy(payment, 60_000)
    assert (len(host.runtime.jobs), sim.contracts.balances[host.wallet.address]) == (1, 60_000)


async def leave_soon(bidding):
    await trio.sleep(1)
    bidding.leaving = True
