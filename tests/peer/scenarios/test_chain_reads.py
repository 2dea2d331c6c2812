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
from meshpeer.peer.provider.payments.x402_sales import ByChannel, Counter, Order
from meshpeer.protocol.deals import ChannelConfig
from meshpeer.protocol.errors import MeshError, PeerFault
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
    (deal,) = host.role.deals.values()
    return buyer, host, deal


def oversized(deal, key):
    return sign_voucher(TOKEN.chain_id, key, deal.channel, 10**12)


@scene
async def test_a_forged_voucher_reads_nothing(sim):
    buyer, host, deal = await running_lease(sim)
    calls = count_calls(host)
    elsewhere = sign_voucher(TOKEN.chain_id, buyer.authorizer, bytes(32), 10**12)
    for voucher in (oversized(deal, EvmKey(b"x" * 32)), elsewhere):
        with pytest.raises(PeerFault, match=r"signature|another channel"):
            await host.role.premises.till.confirm(deal, voucher)
    assert len(calls) == 0


@pytest.mark.parametrize("reachable", [True, False])
@scene
async def test_oversized_vouchers_read_the_chain_a_few_times(sim, reachable):
    buyer, host, deal = await running_lease(sim)
    calls = count_calls(host)
    host.chain.reachable = reachable
    with trio.move_on_after(50):
        async with trio.open_nursery() as nursery:
            for _ in range(TRIES):
                nursery.start_soon(host.role.premises.till.confirm, deal, oversized(deal, buyer.authorizer))
    of_lookout = 5 * 4
    assert len(calls) <= 3 * CONFIRMS_OF_BUYER.burst + of_lookout


@pytest.mark.parametrize("rationed_out", [False, True])
@scene
async def test_a_voucher_on_a_top_up_that_the_host_has_not_seen_is_taken(sim, rationed_out):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 100")
    await trio.sleep(20)
    (deal,) = host.role.deals.values()
    till, ledger = host.role.premises.till, host.role.premises.ledger
    for _ in range(CONFIRMS_OF_BUYER.burst * rationed_out):
        await till.confirm(deal, oversized(deal, buyer.authorizer))

    def forget_the_deposit(payment):
        account = ledger.accounts[deal.channel]
        ledger.save_account(replace(account, balance=account.signed))
        return [payment]

    wire = sim.ether.wire
    tamper(sim, buyer, Payment, forget_the_deposit)
    await trio.sleep(5)
    sim.ether.wire = wire
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts)) == ("succeeded", 1)
    assert await settle(sim, buyer) == pytest.approx(100_000, abs=5)


@scene
async def test_closes_that_the_host_cannot_pay_gas_for_are_rationed(sim):
    buyer, host = await market(sim)
    await run(buyer, "sleep 1")
    till, ledger = host.role.premises.till, host.role.premises.ledger
    till._listed = frozenset()
    (account,) = ledger.accounts.values()
    ledger.save_account(replace(account, sponsored=0))  # as when the buyer made the deposit itself
    sim.contracts.wei[host.authorizer.address] = 0
    calls = count_calls(host)
    for _ in range(TRIES):
        with pytest.raises(MeshError):
            await till.close(buyer.id, Close(config=account.config, voucher=None))
    assert len(calls) == READINGS_OF_BUYER.burst


@pytest.mark.parametrize("cause", ["no visits left", "the contract refuses"])
@scene
async def test_refunds_over_http_that_fail_are_rationed(sim, cause):
    buyer, host = await market(sim)
    till, key = host.role.premises.till, buyer.wallet
    host.runtime.name, counter = "container", Counter(host.role, till)
    vars(host.role.premises.policy)["allow"] = till._listed = frozenset()
    config = ChannelConfig(
        payer=key.address,
        payer_authorizer=key.address,
        receiver=till.terms.receiver,
        receiver_authorizer=till.terms.authorizer,
        token=TOKEN.address,
        withdraw_delay=till.terms.withdraw_delay_s,
        salt=bytes(32),
    )
    voucher = sign_voucher(TOKEN.chain_id, key, channel_id(TOKEN.chain_id, config), 1000)
    deposit = sign_deposit(TOKEN, key, config, 5000, 2**40, bytes(32))
    order = Order(["echo"], {}, None, None, Need(), 1000, b"order", None)
    await counter.sell(order, ByChannel(config, voucher, deposit))

    def refuse(*_):
        raise Rejected("The contract refuses: the payer is block-listed.")

    if cause == "the contract refuses":
        sim.contracts.refund = refuse
    for _ in range(50):
        with suppress(MeshError):
            await counter.refund(ByChannel(config, voucher, None), 1)
    calls, began = count_calls(host), trio.current_time()
    for _ in range(TRIES):
        with pytest.raises(MeshError):
            await counter.refund(ByChannel(config, voucher, None), 1)
    assert (len(calls), trio.current_time()) == (0, began)


@scene
async def test_a_flood_of_receipts_does_not_hurry_a_failing_top_up(sim):
    buyer, _ = await market(sim)
    job = submit(buyer, "sleep 2000")
    await trio.sleep(20)
    buyer.chain.reachable = False
    await trio.sleep(1000)
    calls = count_calls(buyer)
    (deal,) = buyer.role.ledger.open_leases()
    for _ in range(TRIES):
        assert "does not answer" in buyer.role.funds.look_ahead(deal)
        await trio.sleep(0.01)
    assert len(calls) <= 3
    buyer.chain.reachable = True
    assert (await wait(buyer, job)).state == "succeeded"
