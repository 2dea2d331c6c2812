"""A channel's whole life, on the virtual clock: refunds, withdrawals, outages, gas and limits."""

import json
from dataclasses import replace

import pytest
import trio
from scenes import PRICE, held, log_of, market, run, scene, settle, signed, submit, tamper, view, wait

from meshpeer.ledger.bundle import check_bundle
from meshpeer.ledger.eip712 import checksummed
from meshpeer.ledger.vouchers import sign_deposit
from meshpeer.peer.provider.payments.chain_watcher import MARGIN
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.messages import Close, Done, Pause
from meshpeer.simulations.fakes.chain import SimChain
from meshpeer.simulations.fakes.contracts import GAS_PRICE_WEI, SimContracts
from meshpeer.simulations.fakes.database import SimDatabase
from meshpeer.simulations.simulator import TOKEN

DELAY = {"withdraw_delay_s": 900}


def only(node):
    (account,) = node.role.ledger.accounts.values()
    return account


def balance(sim, node):
    sim.contracts.mine()
    return sim.contracts.balances[node.wallet.address]


@scene
async def test_an_idle_channel_is_refunded_unasked_by_whichever_side_is_up(sim):
    buyer, host = await market(sim, idle_refund_ms=2 * 3_600_000)
    cost = (await run(buyer, "sleep 3")).cost
    await trio.sleep(3500)
    assert only(buyer).state == "open"
    await trio.sleep(200)
    assert (only(buyer).state, balance(sim, buyer)) == ("closed", 10**9 - cost)
    cost += (await run(buyer, "sleep 3")).cost
    await buyer.crash()
    await trio.sleep(7300)
    assert (balance(sim, buyer), balance(sim, host)) == (10**9 - cost, cost)
    await buyer.start()  # which still takes that channel to be open
    job = await run(buyer, "sleep 3")
    assert (job.state, len(job.attempts)) == ("succeeded", 1)
    assert await settle(sim, buyer) == cost + job.cost


@pytest.mark.parametrize("gone", [True, False])
@scene
async def test_a_deposit_comes_back_without_its_host_and_through_a_restart(sim, gone):
    buyer, host = await market(sim, **DELAY)
    cost = (await run(buyer, "sleep 7")).cost
    await trio.sleep(1)
    if gone:
        await host.crash()
    else:
        host.chain.reachable = False
        tamper(sim, buyer, Close, lambda close: [])
    sim.contracts.wei[buyer.authorizer.address] = 0
    with pytest.raises(MeshError, match=f"did not refund it .* {checksummed(buyer.authorizer.address)}"):
        await buyer.role.refunds.close(only(buyer).id)
    del sim.contracts.wei[buyer.authorizer.address]
    await trio.sleep(650)
    assert only(buyer).withdrawal_s
    await buyer.crash()
    await buyer.start()
    await trio.sleep(930)
    assert (only(buyer).state, balance(sim, buyer)) == ("closed", 10**9 - cost)
    host.chain.reachable = True
    if gone:
        await host.start()
    assert await host.role.channels.settlement.claim() == cost  # an honest buyer left it its due


@scene
async def test_a_host_that_only_says_it_refunded_is_withdrawn_from(sim):
    buyer, host = await market(sim, **DELAY)
    cost = (await run(buyer, "sleep 1")).cost

    async def lie(link, close):
        await link.send(Done())

    host.role._credit.close, host.chain.reachable = lie, False
    await buyer.role.refunds.close(only(buyer).id)
    await trio.sleep(1000)
    assert balance(sim, buyer) == 10**9 - cost


@scene
async def test_a_withdrawal_under_a_running_job_is_answered_within_a_minute(sim):
    buyer, host = await market(sim, **DELAY)
    job = submit(buyer, "sleep 1000", retries=0)
    await trio.sleep(60)
    await buyer.chain.begin_withdrawal(only(buyer).config, only(buyer).balance)
    await trio.sleep(65)
    assert host.runtime.jobs[0].ended
    assert sim.contracts.channels[only(buyer).id].claimed > 55_000
    assert "began to withdraw" in (await wait(buyer, job)).reason
    assert await settle(sim, buyer) == pytest.approx(host.runtime.jobs[0].worked_s * 1000, abs=5)


@scene
async def test_a_job_runs_through_an_outage_pauses_when_its_deposit_is_gone_and_resumes(sim):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 1500")
    await trio.sleep(10)
    sim.contracts.reachable = False
    await trio.sleep(1100)
    assert view(buyer, job).state == "running"
    await trio.sleep(200)
    assert (view(buyer, job).state, view(buyer, job).cost) == ("paused", held(host))
    assert "paused for lack of funds. The chain does not answer" in view(buyer, job).reason
    assert held(host) == pytest.approx(host.runtime.jobs[0].worked_s * 1000, abs=5)
    sim.contracts.reachable = True
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts)) == ("succeeded", 1)
    assert await settle(sim, buyer) == pytest.approx(1_500_000, abs=10)


@pytest.mark.parametrize("lack", ["chain", "gas", "a way to send"])
@scene
async def test_a_host_that_could_not_claim_stops_lending_in_half_the_delay(sim, lack):
    buyer, host = await market(sim, **DELAY)
    job = submit(buyer, "sleep 1000", retries=0)
    await trio.sleep(20)
    if lack == "chain":
        host.chain.reachable = False
    elif lack == "gas":
        sim.contracts.wei[host.authorizer.address] = 0
    else:
        host.chain.push_pending = SimChain(unreachable := SimContracts(TOKEN), "").push_pending
        unreachable.reachable = False
    await trio.sleep(400)
    assert view(buyer, job).state == "running"
    await trio.sleep(70)
    assert "could not have claimed" in view(buyer, job).reason
    assert "lacks the gas or the chain" in (await run(buyer, "echo hi")).reason
    host.chain.reachable, sim.contracts.wei = True, {}
    vars(host.chain).pop("push_pending", None)
    await trio.sleep(65)
    assert (await run(buyer, "echo hi")).state == "succeeded"
    await settle(sim, buyer)


@scene
async def test_a_host_warns_of_low_gas_and_keeps_the_last_of_it_for_claims(sim):
    buyer, host = await market(sim)
    cost, chain_watcher = (await run(buyer, "sleep 7")).cost, host.role.channels.chain_watcher
    sim.contracts.wei[host.authorizer.address] = MARGIN * 5_000_000 * GAS_PRICE_WEI
    await trio.sleep(610)
    assert chain_watcher.warnings[0].startswith("Gas is low. The hot key has 0.00015 ETH for gas. Send about")
    cost += (await run(buyer, "sleep 1")).cost
    sim.contracts.wei[host.authorizer.address] = MARGIN * 300_000 * GAS_PRICE_WEI
    await trio.sleep(630)
    assert "lacks the gas" in (await run(buyer, "sleep 1")).reason
    assert balance(sim, host) == cost


@scene
async def test_a_slow_chain_stalls_no_job(sim):
    sim.contracts.block_s = 200
    buyer, _ = await market(sim)
    jobs = [submit(buyer, "sleep 3000") for _ in range(2)]
    ended = [await wait(buyer, job) for job in jobs]
    assert [(job.state, len(job.attempts)) for job in ended] == [("succeeded", 1)] * 2
    assert trio.current_time() < 3000 + 200 + 10


@scene
async def test_one_bad_row_blocks_no_other(sim):
    *buyers, host = await market(sim, buyers=9)
    costs = [(await run(buyer, "sleep 1")).cost for buyer in buyers]
    await trio.sleep(1)
    ledger = host.role.ledger
    bad, short = list(ledger.accounts.values())[3:5]
    ledger.save_account(replace(bad, voucher=bad.voucher.model_copy(update={"signature": bytes(65)})))
    sim.contracts.balances["elsewhere"] += short.balance - 400  # as a withdrawal that we slept through
    sim.contracts.channels[short.id] = sim.contracts.channels[short.id]._replace(balance=400)
    assert await host.role.channels.settlement.claim() == sum(costs) - costs[3] - costs[4] + 400
    assert "reverted" not in sim.contracts.transactions
    assert ledger.books.compare(ledger.accounts[short.id])[1] == [
        f"{(costs[4] - 400) / 10**6:g} USDC was charged, and can no longer be claimed"
    ]


@scene
async def test_strangers_burn_a_stated_amount_of_gas_and_a_paying_buyer_is_not_shut_out(sim):
    sim.contracts.block_s = 0.01
    regular, *strangers, host = await market(sim, buyers=9)
    await host.crash()
    host.runtime.name = "container"
    await host.start()
    await run(regular, "sleep 1200")
    await regular.role.refunds.close(only(regular).id)
    before = len(sim.contracts.transactions)
    for buyer in strangers:
        for _ in range(11):
            job = await run(buyer, "echo free", retries=0)
            for channel in list(buyer.role.ledger.accounts):
                await buyer.role.refunds.close(channel)
    assert "too much gas for new buyers" in job.reason
    assert sum(tx.startswith("deposit") for tx in sim.contracts.transactions[before:]) == 60
    assert len(sim.contracts.transactions) - before <= 4 * 60
    assert (await run(regular, "echo hi")).state == "succeeded"


@scene
async def test_a_job_warns_pauses_at_its_budget_and_is_extended_through_restarts(sim):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 100; echo done", budget=60_000)
    await trio.sleep(58)
    assert b"the budget of 0.06 USDC lasts another 10s" in await log_of(buyer, job)
    await trio.sleep(200)
    assert (view(buyer, job).state, held(host)) == ("paused", 60_000)
    await buyer.crash()
    await buyer.start()
    await trio.sleep(1)
    assert view(buyer, job).reason.startswith("paused at its budget of 0.06 USDC. To go on: meshctl extend")
    await buyer.role.submissions.extend(buyer.role.find(job), 90_000, None)
    await buyer.crash()
    await buyer.start()
    await trio.sleep(100)
    assert (view(buyer, job).state, held(host)) == ("paused", 90_000)
    await buyer.role.submissions.extend(buyer.role.find(job), 10**6, None)
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts), ended.budget) == ("succeeded", 1, 10**6)
    assert check_bundle(json.dumps(buyer.role.bundle(buyer.role.find(job))).encode())["cost"] == ended.cost
    assert await settle(sim, buyer) == pytest.approx(100_000, abs=10)


@scene
async def test_a_new_host_gets_no_more_than_its_limit_until_the_user_raises_it(sim):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 1500", budget=10**7, new_host_limit=1_300_000)
    await trio.sleep(10)
    assert b"would pause at the limit of 1.30 USDC" in await log_of(buyer, job)
    await trio.sleep(1400)
    assert view(buyer, job).state == "paused"
    assert 1_270_000 < held(host) <= 1_300_000
    await buyer.role.submissions.extend(buyer.role.find(job), None, 10**7)
    assert (await wait(buyer, job)).state == "succeeded"
    assert (await run(buyer, "sleep 60", new_host_limit=1)).state == "succeeded"  # it is new no longer


@scene
async def test_deposits_at_new_hosts_are_capped_together(sim):
    buyer, *_ = await market(sim, PRICE, PRICE, PRICE, gpus="h100")
    jobs = [submit(buyer, "sleep 30", new_host_limit=2_500_000) for _ in range(3)]
    await trio.sleep(10)
    assert 10**9 - balance(sim, buyer) <= 2_500_000
    reasons = [(await wait(buyer, job)).reason for job in jobs]
    assert [reason and "Raise --new-host-limit" in reason for reason in reasons].count(True) == 1


@scene
async def test_a_host_that_ignores_a_pause_is_paid_two_credits_more_at_most(sim):
    buyer, _ = await market(sim)
    tamper(sim, buyer, Pause, lambda pause: [])
    job = await run(buyer, "sleep 5000", new_host_limit=1_100_000, retries=0)
    assert "must have been frozen" in job.reason or "a receipt for" in job.reason
    assert signed(buyer) <= 1_100_000 + 15_000


@scene
async def test_a_host_cannot_bill_the_time_that_a_buyer_was_away(sim):
    buyer, liar = await market(sim)
    job = submit(buyer, "sleep 5000", retries=0)
    await trio.sleep(20)
    (lease,), before = liar.role.running, signed(buyer)
    await buyer.crash()
    lease._set(replace(lease.meter, credit_ms=10**9))
    await trio.sleep(250)
    await buyer.start()
    assert "a receipt for" in (await wait(buyer, job)).reason
    assert signed(buyer) - before <= 20_000


@scene
async def test_a_locked_wallet_pays_from_its_deposits_and_takes_no_new_job(sim):
    buyer, _ = await market(sim)
    job = submit(buyer, "sleep 1300")
    await trio.sleep(10)
    buyer.role.funds.wallet.key = None
    with pytest.raises(MeshError, match="meshctl wallet unlock"):
        submit(buyer, "echo hi")
    await trio.sleep(1250)
    assert "The wallet is locked" in view(buyer, job).reason
    buyer.role.funds.wallet.key = buyer.wallet
    assert (await wait(buyer, job)).state == "succeeded"


@pytest.mark.parametrize(("ours_h", "theirs_h"), [(0, 1), (0, -1), (1, 0), (-1, 0)])
@scene
async def test_clocks_an_hour_apart_change_no_bill(sim, ours_h, theirs_h):
    buyer, host = await market(sim)
    for node, hours in ((host, theirs_h), (buyer, ours_h)):
        await node.crash()
        node.db, node.clock.skew_ms = SimDatabase(), hours * 3_600_000
    await host.start()
    await buyer.start()
    for _ in range(2):
        job = await run(buyer, "sleep 1500")
        assert (job.state, job.cost) == ("succeeded", pytest.approx(1_500_000, abs=5))
    await settle(sim, buyer)


@scene
async def test_a_buyer_that_lost_its_disk_recovers_its_deposits_from_the_chain(sim):
    buyer, host = await market(sim, **DELAY)
    cost = (await run(buyer, "sleep 7")).cost
    foreign = only(buyer).config.model_copy(update={"payer_authorizer": host.wallet.address})
    await host.chain.deposit(foreign, sign_deposit(TOKEN, buyer.wallet, foreign, 5, 2**40, bytes(32)))
    await buyer.crash()
    buyer.db = SimDatabase()
    await buyer.start()
    assert len(await buyer.role.refunds.recovery.search(days=1)) == 1
    await trio.sleep(100)  # the host sees the withdrawal, claims its due and refunds
    assert (balance(sim, buyer), balance(sim, host), only(buyer).state) == (10**9 - cost - 5, cost, "closed")
    assert buyer.role.ledger.books.compare(only(buyer)) == (cost, [])


@scene
async def test_a_host_that_lost_its_ledger_gets_its_due_from_the_next_voucher_or_the_close(sim):
    *buyers, host = await market(sim, buyers=2)
    costs = [(await run(buyer, "sleep 7")).cost for buyer in buyers]
    await host.crash()
    host.db = SimDatabase()
    await host.start()
    costs.append((await run(buyers[0], "sleep 1")).cost)
    for buyer in buyers:
        await buyer.role.refunds.close(only(buyer).id)
    assert (balance(sim, host), [only(buyer).state for buyer in buyers]) == (sum(costs), ["closed"] * 2)


@scene
async def test_a_top_up_that_a_reorganisation_took_away_is_not_lent_against(sim):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 1000", retries=0)
    await trio.sleep(20)
    account = only(buyer)
    state = sim.contracts.channels[account.id]
    sim.contracts.channels[account.id] = state._replace(balance=50_000)
    sim.contracts.balances["spent elsewhere"] += state.balance - 50_000
    assert "more than the channel holds" in (await wait(buyer, job)).reason
    assert await host.role.channels.settlement.claim() == 50_000
    assert host.runtime.jobs[0].worked_s <= 50 + 15


@scene
async def test_a_wallet_too_small_to_start_a_job_makes_no_deposit(sim):
    buyer, _ = await market(sim, 100 * PRICE, money=1_100_000)
    assert (
        "holds 1.10 USDC, confirmed and unpledged, and the deposit needs 2.00"
        in (await run(buyer, "echo")).reason
    )
    assert sim.contracts.transactions == []
