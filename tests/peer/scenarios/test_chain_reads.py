"""However often a peer asks, it makes a node call its RPC service a bounded number of times."""

from contextlib import suppress
from dataclasses import replace

import pytest
import trio
from scenes import market, run, scene, settle, submit, tamper, wait

from meshpeer.ledger.chain import Rejected
from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.vouchers import channel_id, sign_deposit, sign_voucher
from meshpeer.peer.provider.payments.channels import CONFIRMS_OF_BUYER, READINGS_OF_BUYER
from meshpeer.peer.provider.payments.x402_sales import ByChannel, Order, X402Sales
from meshpeer.protocol.errors import MeshError, PeerFault
from meshpeer.protocol.leases import ChannelConfig
from meshpeer.protocol.messages import Close, Payment
from meshpeer.protocol.records import Need
from meshpeer.simulations.simulator import TOKEN

TRIES = 500


def count_calls(node):
    calls = []
    reach = node.chain._reach

    async def counted():
        calls.append(trio.current_time())
        return await reach()

    node.chain._reach = counted
    return calls


async def running_lease(sim):
    buyer, host = await market(sim)
    submit(buyer, "sleep 1000")
    await trio.sleep(20)
    (terms,) = (lease.terms for lease in host.role.leases.values())
    return buyer, host, terms


def oversized(terms, key):
    return sign_voucher(TOKEN.chain_id, key, terms.channel, 10**12)


@scene
async def test_a_forged_voucher_reads_nothing(sim):
    buyer, host, terms = await running_lease(sim)
    calls = count_calls(host)
    elsewhere = sign_voucher(TOKEN.chain_id, buyer.authorizer, bytes(32), 10**12)
    for voucher in (oversized(terms, EvmKey(b"x" * 32)), elsewhere):
        with pytest.raises(PeerFault, match=r"signature|another channel"):
            await host.role.channels.confirm(terms, voucher)
    assert len(calls) == 0


@pytest.mark.parametrize("reachable", [True, False])
@scene
async def test_oversized_vouchers_read_the_chain_a_few_times(sim, reachable):
    buyer, host, terms = await running_lease(sim)
    calls = count_calls(host)
    host.chain.reachable = reachable
    with trio.move_on_after(50):
        async with trio.open_nursery() as nursery:
            for _ in range(TRIES):
                nursery.start_soon(host.role.channels.confirm, terms, oversized(terms, buyer.authorizer))
    of_chain_watcher = 5 * 4
    assert len(calls) <= 3 * CONFIRMS_OF_BUYER.burst + of_chain_watcher


@pytest.mark.parametrize("rate_limited_out", [False, True])
@scene
async def test_a_voucher_on_a_top_up_that_the_host_has_not_seen_is_taken(sim, rate_limited_out):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 100")
    await trio.sleep(20)
    (terms,) = (lease.terms for lease in host.role.leases.values())
    channels, ledger = host.role.channels, host.role.ledger
    for _ in range(CONFIRMS_OF_BUYER.burst * rate_limited_out):
        await channels.confirm(terms, oversized(terms, buyer.authorizer))

    def forget_the_deposit(payment):
        account = ledger.accounts[terms.channel]
        ledger.save_account(replace(account, balance=account.signed))
        return [payment]

    wire = sim.transport.wire
    tamper(sim, buyer, Payment, forget_the_deposit)
    await trio.sleep(5)
    sim.transport.wire = wire
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts)) == ("succeeded", 1)
    assert await settle(sim, buyer) == pytest.approx(100_000, abs=5)


@scene
async def test_closes_that_the_host_cannot_pay_gas_for_are_rationed(sim):
    buyer, host = await market(sim)
    await run(buyer, "sleep 1")
    channels, ledger = host.role.channels, host.role.ledger
    channels._policy.allow = frozenset()
    (account,) = ledger.accounts.values()
    ledger.save_account(replace(account, sponsored=0))  # as when the buyer made the deposit itself
    sim.contracts.wei[host.authorizer.address] = 0
    calls = count_calls(host)
    for _ in range(TRIES):
        with pytest.raises(MeshError):
            await channels.close(buyer.id, Close(config=account.config, voucher=None))
    assert len(calls) == READINGS_OF_BUYER.burst


@pytest.mark.parametrize("cause", ["no visits left", "the contract refuses"])
@scene
async def test_refunds_over_http_that_fail_are_rationed(sim, cause):
    buyer, host = await market(sim)
    channels, key = host.role.channels, buyer.wallet
    host.runtime.name, x402_sales = "container", X402Sales(host.role, channels)
    host.role.policy.allow = frozenset()
    config = ChannelConfig(
        payer=key.address,
        payer_authorizer=key.address,
        receiver=channels.terms.receiver,
        receiver_authorizer=channels.terms.authorizer,
        token=TOKEN.address,
        withdraw_delay=channels.terms.withdraw_delay_s,
        salt=bytes(32),
    )
    voucher = sign_voucher(TOKEN.chain_id, key, channel_id(TOKEN.chain_id, config), 1000)
    deposit = sign_deposit(TOKEN, key, config, 5000, 2**40, bytes(32))
    order = Order(["echo"], {}, None, None, Need(), 1000, b"order", None)
    await x402_sales.sell(order, ByChannel(config, voucher, deposit))

    def refuse(*_):
        raise Rejected("The contract refuses: the payer is block-listed.")

    if cause == "the contract refuses":
        sim.contracts.refund = refuse
    for _ in range(50):
        with suppress(MeshError):
            await x402_sales.refund(ByChannel(config, voucher, None), 1)
    calls, began = count_calls(host), trio.current_time()
    for _ in range(TRIES):
        with pytest.raises(MeshError):
            await x402_sales.refund(ByChannel(config, voucher, None), 1)
    assert (len(calls), trio.current_time()) == (0, began)


@scene
async def test_a_flood_of_receipts_does_not_hurry_a_failing_top_up(sim):
    buyer, _ = await market(sim)
    job = submit(buyer, "sleep 2000")
    await trio.sleep(20)
    buyer.chain.reachable = False
    await trio.sleep(1000)
    calls = count_calls(buyer)
    (terms,) = buyer.role.ledger.open_leases()
    for _ in range(TRIES):
        assert "does not answer" in buyer.role.funds.look_ahead(terms)
        await trio.sleep(0.01)
    assert len(calls) <= 3
    buyer.chain.reachable = True
    assert (await wait(buyer, job)).state == "succeeded"
