"""Honest peers, on the virtual clock."""

import itertools
from pathlib import Path

import pytest
import trio
from scenes import PRICE, held, log_of, market, run, scene, signed, submit, tamper, view, wait

from meshpeer.market.pricing import PriceList
from meshpeer.peer.config.policy import Policy
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.messages import Ask, BidMessage, Start


@scene
async def test_a_job_is_paid_for_its_time_and_settles_to_the_unit(sim):
    buyer, host = await market(sim)
    job = await run(buyer, "sleep 61", gpu="h100:2")
    (attempt,) = job.attempts
    assert job.state == "succeeded"
    assert 60_990 <= attempt.billed_ms <= 61_000
    assert job.cost == 2 * attempt.billed_ms
    assert len(buyer.role.bundle(buyer.role.find(job.id))["attempts"][0]["receipts"]) == 13
    await buyer.role.refunds.close(*buyer.role.ledger.accounts)
    assert sim.contracts.balances == {buyer.wallet.address: 10**9 - job.cost, host.wallet.address: job.cost}


@scene
async def test_a_funded_channel_needs_no_transaction_and_a_closed_one_is_never_reused(sim):
    buyer, _ = await market(sim)
    await run(buyer, "sleep 1")
    sim.contracts.reachable = False
    assert (await run(buyer, "sleep 1")).state == "succeeded"
    assert len(sim.contracts.transactions) == 1
    sim.contracts.reachable = True
    await buyer.role.refunds.close(*buyer.role.ledger.accounts)
    await run(buyer, "sleep 1")
    assert [account.state for account in buyer.role.ledger.accounts.values()] == ["closed", "open"]


@scene
async def test_long_jobs_share_a_channel_and_top_ups_never_stall_them(sim):
    buyer, host = await market(sim)
    jobs = [submit(buyer, "sleep 2400"), submit(buyer, "sleep 1801")]
    costs = [(await wait(buyer, job)).cost for job in jobs]
    assert trio.current_time() < 2410
    assert sum(tx.startswith("deposit") for tx in sim.contracts.transactions) > 2
    assert len(buyer.role.ledger.accounts) == 1
    await trio.sleep(1)
    assert sum(costs) == signed(buyer) == held(host)


@scene
async def test_the_cheapest_bid_wins_without_waiting_for_hosts_that_cannot(sim):
    buyer, dear, cheap = await market(sim, 2 * PRICE, PRICE)
    await run(buyer, "echo warm")
    tamper(sim, dear, BidMessage, lambda quote: [])
    began = trio.current_time()
    assert (await run(buyer, "echo hi")).attempts[0].provider == cheap.id
    assert trio.current_time() - began < 0.2


@scene
async def test_a_silent_host_delays_one_auction_by_the_deadline(sim):
    buyer, dear, cheap = await market(sim, 2 * PRICE, PRICE)
    tamper(sim, cheap, BidMessage, lambda quote: [])
    assert (await run(buyer, "echo hi")).attempts[0].provider == dear.id
    assert trio.current_time() < 2 + 1 + sim.contracts.block_s + 1
    began = trio.current_time()
    await run(buyer, "echo hi")
    assert trio.current_time() - began < 0.2


@scene
async def test_price_is_weighed_against_speed(sim):
    slow = sim.add_provider("t4", Policy(PriceList(PRICE // 2)))
    buyer, fast = await market(sim)
    assert (await run(buyer, "echo hi")).attempts[0].provider == fast.id
    assert (await run(buyer, "echo hi", max_price=PRICE // 2)).attempts[0].provider == slow.id


@scene
async def test_an_auction_reaches_past_its_first_shortlist(sim):
    buyer, *hosts = await market(sim, *range(PRICE, PRICE + 12_000, 1000), gpus="h100")
    jobs = [submit(buyer, "sleep 100") for _ in hosts]
    assert {(await wait(buyer, job)).attempts[0].provider for job in jobs} == {host.id for host in hosts}


@scene
async def test_no_match_says_how_many_hosts_and_why(sim):
    sim.add_provider("a100", Policy(PriceList(PRICE)))
    buyer, *_ = await market(sim, PRICE, 2 * PRICE)
    job = await run(buyer, "echo hi", gpu="h100", max_price=1_000_000)
    assert (job.state, job.exit_code, job.attempts) == ("failed", None, [])
    assert job.reason == (
        "No host matches: 3 hosts turned down, 2 for a price above your maximum of 1.00, "
        "1 for another GPU model (a100). The lowest price that fits is 3.60 a GPU-hour."
    )
    assert "2 for too few GPUs (2)" in (await run(buyer, "echo hi", gpu="h100:4")).reason
    assert "3 for having no container runtime" in (await run(buyer, "echo hi", image="ubuntu")).reason


@scene
async def test_a_stranger_gets_no_process(sim):
    _, host = await market(sim)
    stranger = await sim.add_buyer(0).start()
    assert "1 for refusing (you are not on its allow list)" in (await run(stranger, "echo hi")).reason
    assert host.runtime.jobs == []


@scene
async def test_busy_hosts_queue_jobs_in_order_without_polling(sim):
    buyer, _ = await market(sim, gpus="h100")
    asks = []
    tamper(sim, buyer, Ask, lambda ask: asks.append(ask) or [ask])
    first = submit(buyer, "sleep 15")
    await trio.sleep(3)
    waiting = []
    for _ in range(3):
        waiting.append(submit(buyer, "sleep 1"))
        await trio.sleep(1)
    assert {view(buyer, job).reason for job in waiting} == {"waiting for a free GPU: 1 matching host busy"}
    assert len(asks) == 3
    assert (await buyer.role.cancel(waiting.pop(1))).state == "cancelled"
    ends = [(await wait(buyer, job)).ended_ms for job in [first, *waiting]]
    assert all(1000 < later - earlier < 1300 for earlier, later in itertools.pairwise(ends))


@scene
async def test_rival_buyers_never_share_a_gpu(sim):
    *buyers, host = await market(sim, gpus="h100:3", buyers=4)
    jobs = [(b, submit(b, "sleep 2", gpu=f"any:{count}")) for b in buyers for count in (1, 2, 1)]
    most = 0
    while any(buyer.role.live for buyer in buyers):
        in_use = [gpu for job in host.runtime.jobs if not job.ended for gpu in job.task.gpus]
        assert len(in_use) == len(set(in_use))
        most = max(most, len(in_use))
        await trio.sleep(0.01)
    assert most == 3
    assert {view(buyer, job).state for buyer, job in jobs} == {"succeeded"}


@pytest.mark.parametrize("budget", [1, 4_999, 12_345])
@scene
async def test_a_budget_is_a_hard_limit(sim, budget):
    buyer, _ = await market(sim)
    job = await run(buyer, "sleep 100", budget=budget)
    assert (job.state, job.exit_code, job.cost, signed(buyer)) == ("failed", None, budget, budget)
    assert "Stopped at its budget" in job.reason


@scene
async def test_a_timeout_ends_the_job_and_the_bill(sim):
    buyer, host = await market(sim)
    job = await run(buyer, "sleep 100", timeout_ms=7000)
    assert (job.state, job.reason, job.cost) == ("failed", "Timed out after 7s.", 7000)
    assert host.runtime.jobs[0].worked_s < 7.01


@scene
async def test_a_jobs_own_failure_is_not_retried(sim):
    buyer, *_ = await market(sim, PRICE, PRICE)
    job = await run(buyer, "exit 3")
    assert (job.state, job.exit_code, len(job.attempts)) == ("failed", 3, 1)


@scene
async def test_an_empty_wallet_stops_the_job_with_all_work_paid(sim):
    buyer, host = await market(sim, money=1_100_000)
    job = await run(buyer, "sleep 5000")
    await trio.sleep(1)
    assert job.reason.startswith("Stopped for lack of funds. The wallet holds 0.00 USDC,")
    assert 1_080_000 < job.cost == held(host) <= 1_100_000
    assert abs(host.runtime.jobs[0].worked_s * 1000 - job.cost) < 5


@scene
async def test_a_channel_in_use_stays_open(sim):
    buyer, _ = await market(sim)
    job = submit(buyer, "sleep 20")
    await trio.sleep(10)
    with pytest.raises(MeshError, match="still running"):
        await buyer.role.refunds.close(*buyer.role.ledger.accounts)
    assert (await wait(buyer, job)).state == "succeeded"


@scene
async def test_a_free_lease_needs_no_chain(sim):
    buyer, _ = await market(sim, 0)
    sim.contracts.reachable = False
    job = await run(buyer, "sleep 60", budget=0)
    assert (job.state, job.cost, buyer.role.ledger.accounts) == ("succeeded", 0, {})


@scene
async def test_a_queued_job_runs_the_files_as_they_were_submitted(sim):
    buyer, host = await market(sim, gpus="h100")
    submit(buyer, "sleep 10")
    buyer.files.data[Path("/project/config")] = b"lr=0.1"
    job = submit(buyer, "cp config $MESH_OUTPUT/seen", dir="/project", out="/out")
    await trio.sleep(1)
    buyer.files.data[Path("/project/config")] = b"lr=0.2"
    await wait(buyer, job)
    assert buyer.files.under(Path("/out")) == {"seen": b"lr=0.1"}
    await trio.sleep(1)
    assert host.files.under(Path("/node/leases")) == {}


@scene
async def test_a_secret_goes_to_the_winner_alone_and_is_never_stored(sim):
    buyer, winner, _ = await market(sim, PRICE, 2 * PRICE)
    told = []
    sim.transport.wire = lambda source, target, frame: (
        (b"hunter2" in frame and told.append(target)) or [frame]
    )
    job = await run(buyer, "sleep 1", secrets={"TOKEN": "hunter2"})
    assert told == [winner.id]
    assert winner.runtime.jobs[0].task.env["TOKEN"] == "hunter2"
    stored = b"".join(node.db._db.serialize() for node in (buyer, winner)) + await log_of(buyer, job.id)
    assert b"hunter2" not in stored + job.model_dump_json().encode()
    assert "hunter2" not in repr(Start(command=("x",), env={"TOKEN": "hunter2"}))


@scene
async def test_a_provider_claims_unasked_past_its_cap_and_when_a_buyer_withdraws(sim):
    buyer, host = await market(sim)
    first = await run(buyer, "sleep 10")
    await trio.sleep(300)
    assert sim.contracts.balances[host.wallet.address] == 0
    (account,) = buyer.role.ledger.accounts.values()
    await buyer.chain.begin_withdrawal(account.config, account.balance)
    await trio.sleep(620)
    assert sim.contracts.balances[host.wallet.address] == first.cost
    await run(buyer, "sleep 5200")
    assert sim.contracts.balances[host.wallet.address] >= 5_000_000
