"""A host over time: faults, planned stops, its operator's rules, and what it costs to watch the chain."""

import pytest
import trio
from scenes import PRICE, log_of, market, run, scene, settle, submit, view, wait

from meshpeer.market.downtime import MOVE_MS
from meshpeer.peer.interfaces.runtime import Fault
from meshpeer.peer.payments_report import Question
from meshpeer.peer.provider.payments import earnings
from meshpeer.peer.provider.retirement import retire
from meshpeer.peer.provider.status import describe
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.records import Downtime

DOWN = Fault("its container engine is down", "Start it.")
MINUTE_MS = 60_000


def failures(buyer, host):
    return buyer.role.host_history.standing(host.id).failed


def announce(host, in_ms, for_ms=None):
    starts_ms = host.clock.now_ms() + in_ms
    host.role.schedule.announce(Downtime(starts_ms=starts_ms, ends_ms=for_ms and starts_ms + for_ms))


@scene
async def test_a_job_waits_out_a_short_fault_and_a_long_one_takes_the_host_off_the_market(sim):
    buyer, host = await market(sim)
    sim.nursery.start_soon(host.role.health.run)
    host.runtime.fault = DOWN
    await trio.sleep(1)
    job = submit(buyer, "echo hi", retries=0)
    await trio.sleep(60)
    assert (view(buyer, job).state, describe(host.role)["advice"][0]) == (
        "queued",
        "No bid is made. Start it.",
    )
    host.runtime.fault = None
    assert ((await wait(buyer, job)).state, failures(buyer, host)) == ("succeeded", 0)
    host.runtime.fault = DOWN
    await trio.sleep(130)
    assert "No host" in (await run(buyer, "echo hi")).reason


@scene
async def test_retries_on_the_same_host_back_off(sim):
    buyer, host = await market(sim)
    start, works_at = host.runtime.start, trio.current_time() + 50

    async def fail_for_a_while(task):
        if trio.current_time() < works_at:
            raise MeshError("broken in a way that no check sees")
        return await start(task)

    host.runtime.start = fail_for_a_while
    job = await run(buyer, "echo hi")
    assert (job.state, len(job.attempts)) == ("succeeded", 5)


@pytest.mark.parametrize(("notice_ms", "blamed"), [(20 * MINUTE_MS, 0), (MOVE_MS + MINUTE_MS, 1)])
@scene
async def test_a_running_job_moves_before_maintenance_and_notice_saves_the_rating(sim, notice_ms, blamed):
    buyer, host, other = await market(sim, PRICE, PRICE + PRICE // 2)
    job = submit(buyer, "train 400 saving", retries=blamed)
    await trio.sleep(60)
    announce(host, notice_ms, 30 * MINUTE_MS)
    await trio.sleep(notice_ms / 1000 - 240)
    assert [attempt.provider for attempt in view(buyer, job).attempts] == [host.id, other.id]
    assert (host.role.inventory.offers, b"this host stops the job in" in await log_of(buyer, job)) == (
        (),
        True,
    )
    assert ((await wait(buyer, job)).state, failures(buyer, host)) == ("succeeded", blamed)
    await trio.sleep(max(host.role.schedule.downtime.ends_ms - host.clock.now_ms(), 0) / 1000 + 2)
    other.role.drain(True)
    assert (await run(buyer, "echo hi")).attempts[0].provider == host.id
    await settle(sim, buyer)


@scene
async def test_buyers_avoid_a_host_that_ends_before_their_job_would(sim):
    buyer, ending, lasting = await market(sim, PRICE, PRICE + PRICE // 2)
    announce(ending, 120 * MINUTE_MS)
    await trio.sleep(5)
    assert buyer.role.discovery.directory.listings[ending.id].record.downtime.ends_ms is None
    for timeout_ms, winner in [(60 * MINUTE_MS, ending), (180 * MINUTE_MS, lasting), (None, lasting)]:
        assert (await run(buyer, "echo hi", timeout_ms=timeout_ms)).attempts[0].provider == winner.id
    lasting.role.drain(True)
    assert "before your --timeout" in (await run(buyer, "echo hi", timeout_ms=180 * MINUTE_MS)).reason


@scene
async def test_a_buyer_is_told_when_the_only_host_is_in_maintenance(sim):
    buyer, host = await market(sim)
    announce(host, MINUTE_MS, 30 * MINUTE_MS)
    await trio.sleep(5)
    assert "in maintenance" in (await run(buyer, "echo hi")).reason


@pytest.mark.parametrize(("script", "state"), [("train 70 saving", "succeeded"), ("train 70", "failed")])
@scene
async def test_a_job_goes_back_to_a_host_with_a_longest_lease_only_if_it_has_saved(sim, script, state):
    buyer, host = await market(sim, longest_lease_ms=2 * MINUTE_MS)
    job = await run(buyer, script, retries=1)
    assert (job.state, failures(buyer, host), len(job.attempts) > 1) == (state, 0, state == "succeeded")
    assert max(attempt.billed_ms for attempt in job.attempts) in range(2 * MINUTE_MS, 2 * MINUTE_MS + 100)


@scene
async def test_a_host_may_rent_only_several_gpus_at_once(sim):
    buyer, _ = await market(sim, min_gpus=2)
    assert "renting no fewer than 2 GPUs" in (await run(buyer, "echo hi")).reason
    assert (await run(buyer, "echo hi", gpu="h100:2")).state == "succeeded"


@scene
async def test_a_feature_is_asked_only_of_hosts_that_list_it(sim):
    buyer, host = await market(sim)
    assert "building no environments" in (await run(buyer, "echo hi", setup="true")).reason
    assert not host.role.bidding.answers


@pytest.mark.parametrize("delay_s", [900, 86_400])
@scene
async def test_an_idle_host_seldom_looks_at_the_chain_and_still_claims_in_time(sim, delay_s):
    buyer, host = await market(sim, withdraw_delay_s=delay_s, idle_refund_ms=10**10)
    cost = (await run(buyer, "sleep 7")).cost
    (account,) = buyer.role.ledger.accounts.values()
    await buyer.crash()
    looks, read = [], host.chain.read
    host.chain.read = lambda channels: looks.append(channels) or read(channels)
    await trio.sleep(86_400)
    assert len(looks) <= 290  # test_chain.py counts the calls in one look
    await buyer.chain.begin_withdrawal(account.config, account.balance)
    await trio.sleep(delay_s / 2)
    assert sim.contracts.balances[host.wallet.address] == cost


@pytest.mark.parametrize("how", ["blocked the address", "paused"])
@scene
async def test_a_host_that_cannot_be_paid_out_says_so_and_stops_selling(sim, how):
    buyer, host = await market(sim)
    cost, channels = (await run(buyer, "sleep 7")).cost, host.role.channels
    sim.contracts.paused = how == "paused"
    sim.contracts.blacklisted = {host.wallet.address} if how != "paused" else set()
    await trio.sleep(610)
    assert "its payouts are blocked" in (await run(buyer, "echo hi")).reason
    with pytest.raises(MeshError, match="cannot be paid out"):
        await channels.settlement.claim()
    earned = await earnings.report(host.role.ledger, channels, Question())
    assert (earned.claimed, earned.awaiting_payout, how in earned.payout_problem) == (cost, cost, True)
    sim.contracts.paused, sim.contracts.blacklisted = False, set()
    await trio.sleep(1300)
    assert (await earnings.report(host.role.ledger, channels, Question())).awaiting_payout == 0
    assert sim.contracts.balances[host.wallet.address] == cost


@scene
async def test_a_blocked_wallet_is_named_and_no_host_is_blamed(sim):
    buyer, host = await market(sim)
    sim.contracts.blacklisted = {buyer.wallet.address}
    assert ("has blocked the address" in (await run(buyer, "echo hi")).reason, failures(buyer, host)) == (
        True,
        0,
    )


@scene
async def test_a_retired_host_has_claimed_refunded_and_returned_its_gas(sim):
    buyer, host = await market(sim)
    cost = (await run(buyer, "sleep 7")).cost
    host.role.drain(True)
    done = await retire(host.role, None)
    balances, wei = sim.contracts.balances, sim.contracts.wei
    assert (balances[host.wallet.address], balances[buyer.wallet.address]) == (cost, sim.supply - cost)
    assert (wei[host.authorizer.address], wei[host.wallet.address]) == (0, done["gas_wei"])
