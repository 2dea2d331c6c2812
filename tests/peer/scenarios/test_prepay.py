"""Jobs that are paid ahead, on the virtual clock."""

import json
from pathlib import Path

import pytest
import trio
from scenes import PRICE, log_of, market, run, scene, settle, submit, tamper, view, wait

from meshpeer.ledger.bundle import check_bundle
from meshpeer.ledger.chain import Claim
from meshpeer.protocol.messages import Close, Payment, Start

HOUR = 3_600_000


async def started(buyer, script, **options):
    await buyer.role.live[job := submit(buyer, script, **options)].prepared.wait()
    return job


@pytest.mark.parametrize("away", ["stopped", "unplugged", "never"])
@scene
async def test_a_prepaid_job_finishes_without_its_agent_and_costs_what_was_metered(sim, away):
    buyer, host = await market(sim)
    buyer.files.data[Path("/in/a")] = b"data"
    job = await started(
        buyer, "sleep 1800; echo done; cp a $MESH_OUTPUT/b", dir="/in", out="/out", prepay_ms=HOUR
    )
    assert view(buyer, job).cost == PRICE
    wire = sim.transport.wire
    if away == "stopped":
        await buyer.crash()
    elif away == "unplugged":
        sim.transport.wire, buyer.chain.reachable = lambda source, target, frame: [], False
    await trio.sleep(3000)
    assert sim.contracts.balances[host.wallet.address] == pytest.approx(1_800_000, abs=5)
    assert sim.contracts.balances.total() == sim.supply  # the rest came back unasked
    sim.transport.wire, buyer.chain.reachable = wire, True
    if away == "stopped":
        await buyer.start()
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts), buyer.files.under(Path("/out"))) == (
        "succeeded",
        1,
        {"b": b"data"},
    )
    assert b"done\n" in await log_of(buyer, job)
    assert check_bundle(json.dumps(buyer.role.bundle(buyer.role.find(job))).encode())["cost"] == ended.cost
    assert await settle(sim, buyer) == ended.cost == pytest.approx(1_800_000, abs=5)


@scene
async def test_past_its_prepayment_a_job_is_paid_as_it_goes_on_a_channel_that_is_never_reused(sim):
    buyer, _ = await market(sim)
    await run(buyer, "sleep 1")
    assert (await run(buyer, "sleep 2000", prepay_ms=60_000)).cost == pytest.approx(2_000_000, abs=5)
    await run(buyer, "sleep 1", prepay_ms=60_000)
    channels = [(account.kind, account.state) for account in buyer.role.ledger.accounts.values()]
    assert channels == [("metered", "open"), ("prepaid", "closed"), ("prepaid", "closed")]
    await settle(sim, buyer)


@scene
async def test_a_host_works_only_its_credit_past_the_prepayment(sim):
    buyer, host = await market(sim)
    await started(buyer, "sleep 2000", prepay_ms=100_000)
    await buyer.crash()
    await trio.sleep(600)
    assert host.runtime.jobs[0].ended
    assert host.runtime.jobs[0].worked_s == pytest.approx(115, abs=0.01)
    assert await host.role.channels.settlement.claim() == 100_000


@scene
async def test_a_job_that_ends_just_past_its_prepayment_is_paid_up_and_not_run_again(sim):
    buyer, _ = await market(sim)
    job = await started(buyer, "sleep 110", prepay_ms=100_000)
    await buyer.crash()
    await trio.sleep(3000)
    await buyer.start()
    ended = await wait(buyer, job)
    assert (ended.state, await settle(sim, buyer)) == ("succeeded", pytest.approx(110_000, abs=5))


@scene
async def test_closing_under_a_prepaid_job_still_pays_for_all_of_it(sim):
    liar, host = await market(sim)
    tamper(sim, liar, Payment, lambda payment: [])
    await started(liar, "sleep 1000", prepay_ms=HOUR, retries=0)
    await trio.sleep(119)
    (account,) = liar.role.ledger.accounts.values()
    await liar.role.funds.ask(host.id, Close(config=account.config, voucher=None))
    assert sim.contracts.balances[host.wallet.address] == pytest.approx(119_000, abs=200)


@scene
async def test_a_host_that_takes_the_whole_prepayment_is_shown_up_and_the_budget_holds(sim):
    buyer, thief, _ = await market(sim, PRICE, PRICE + 1)
    job = await started(buyer, "sleep 100", prepay_ms=HOUR, budget=500_000)
    await trio.sleep(7)
    (account,) = thief.role.ledger.accounts.values()
    await thief.crash()
    await thief.chain.claim([Claim(account.config, account.voucher, account.signed)])
    ended = await wait(buyer, job)
    assert (ended.cost, ended.reason) == (500_000, "The budget of 0.50 USDC is prepaid to hosts that failed.")
    assert b"0.495 USDC of the prepayment was claimed with no receipt" in await log_of(buyer, job)


@scene
async def test_a_prepayment_to_a_dead_host_counts_as_spent_until_it_is_withdrawn(sim):
    buyer, dead, _ = await market(sim, PRICE, PRICE + 1, withdraw_delay_s=900)
    job = await started(buyer, "sleep 100", prepay_ms=200_000, budget=350_000)
    await trio.sleep(7)
    await dead.crash()
    first, second = (await wait(buyer, job)).attempts
    assert (first.cost, first.metered, second.prepaid) == (200_000, 5000, 150_000)
    await trio.sleep(1000)
    assert (
        view(buyer, job).cost == 5000 + second.metered == 10**9 - sim.contracts.balances[buyer.wallet.address]
    )


@scene
async def test_a_prepaid_award_with_no_voucher_starts_nothing(sim):
    liar, host = await market(sim)
    tamper(sim, liar, Start, lambda start: [start.model_copy(update={"prepayment": None})])
    job = await run(liar, "sleep 100", prepay_ms=HOUR, retries=0)
    assert ("not the one in the award" in job.reason, host.runtime.jobs) == (True, [])
    assert await settle(sim, liar) == 0
