"""Crashes and cut links, on the virtual clock."""

from dataclasses import replace
from pathlib import Path

import pytest
import trio
from scenes import PRICE, held, market, run, scene, signed, stdout, submit, tamper, view, wait

from meshpeer.protocol.limits import KEEP_OUTPUTS_S
from meshpeer.protocol.messages import Chunk, Fetch, Fund, Payment, Started

COUNTING = ";".join(f"echo {n}; sleep 4" for n in range(10))
COUNTED = "".join(f"{n}\n" for n in range(10)).encode()


@scene
async def test_a_dead_host_costs_one_attempt_and_the_budget_spans_both(sim):
    buyer, first, second = await market(sim, PRICE, PRICE + 1)
    job = submit(buyer, "sleep 100", budget=30_000)
    await trio.sleep(14)
    await first.crash()
    ended = await wait(buyer, job)
    assert [(a.provider, a.cost) for a in ended.attempts] == [(first.id, 10_000), (second.id, 20_000)]
    assert signed(buyer) == 30_000


@scene
async def test_retries_run_out_with_a_reason(sim):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 100", retries=0)
    await trio.sleep(14)
    await host.crash()
    assert "Gave up after 1 attempt" in (await wait(buyer, job)).reason


@pytest.mark.parametrize("message", range(1, 54))
@scene
async def test_a_cut_at_any_message_loses_no_output_and_no_money(sim, message):
    buyer, host = await market(sim)
    buyer.files.data[Path("/in/a")] = b"data"
    count = 0

    def wire(source, target, frame):
        nonlocal count
        if (count := count + 1) != message:
            return [frame]
        for stream in list(buyer.network.streams):
            stream.close()
        return []

    sim.transport.wire = wire
    job = await run(buyer, f"{COUNTING}; cp a $MESH_OUTPUT/b", dir="/in", out="/out")
    await trio.sleep(1)
    assert count >= message
    assert (job.state, await stdout(buyer, job.id)) == ("succeeded", COUNTED)
    assert buyer.files.under(Path("/out")) == {"b": b"data"}
    assert 39_990 <= job.cost == signed(buyer) == held(host) <= 40_000


@scene
async def test_an_unpaid_job_is_frozen_unbilled_and_thaws_when_paid(sim):
    buyer, host = await market(sim)
    wire = sim.transport.wire
    withheld = []
    tamper(sim, buyer, Payment, lambda payment: withheld.append(payment) or [])
    job = submit(buyer, "sleep 40")
    await trio.sleep(100)
    assert view(buyer, job).state == "paused"
    assert host.runtime.jobs[0].worked_s == pytest.approx(15, abs=0.002)
    sim.transport.wire = wire
    await host.role.find_running(view(buyer, job).attempts[0].lease).take(withheld[-1])
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts)) == ("succeeded", 1)
    assert 39_990 <= ended.cost <= 40_000


@pytest.mark.parametrize("crash_s", [0.01, 0.2, 1, 2.47, 2.5, 2.52, 7.55, 20, 42.5, 42.53])
@scene
async def test_a_restarted_agent_takes_its_job_up(sim, crash_s):
    buyer, host = await market(sim)
    job = submit(buyer, COUNTING)
    await buyer.db.flush()
    await trio.sleep(crash_s)
    await buyer.crash()
    await trio.sleep(60)
    await buyer.start()
    ended = await wait(buyer, job)
    await trio.sleep(1)
    assert (ended.state, await stdout(buyer, job)) == ("succeeded", COUNTED)
    assert 39_990 <= ended.cost == signed(buyer) == held(host) <= 40_000


@scene
async def test_a_host_stops_a_job_whose_buyer_never_returns(sim):
    buyer, host = await market(sim)
    submit(buyer, "sleep 9999")
    await trio.sleep(10)
    await buyer.crash()
    await trio.sleep(330)
    assert host.role.inventory.holders == {}
    assert host.runtime.jobs[0].worked_s * 1000 - held(host) <= 15_002
    await trio.sleep(KEEP_OUTPUTS_S + 100)
    assert host.role.leases == {}


@scene
async def test_a_restarted_provider_can_cash_its_vouchers_alone(sim):
    buyer, host = await market(sim)
    job = await run(buyer, "sleep 12")
    await trio.sleep(1)
    await buyer.crash()
    await host.crash()
    await host.start()
    assert (
        await host.role.channels.settlement.claim() == job.cost == sim.contracts.balances[host.wallet.address]
    )


@scene
async def test_a_provider_that_dies_after_deleting_a_leases_folder_starts_again(sim, monkeypatch):
    buyer, host = await market(sim)
    monkeypatch.setattr(host.role.ledger, "end_lease", lambda *_: host.kill())
    await run(buyer, "sleep 1")
    await host.down.wait()
    await host.start()
    assert (await run(buyer, "sleep 1")).state == "succeeded"
    await trio.sleep(1)
    assert host.role.ledger.open_leases() == []


@scene
async def test_a_host_that_shuts_down_hands_the_job_on_and_leaves_the_market(sim):
    buyer, first, second = await market(sim, PRICE, PRICE + 1)
    job = submit(buyer, "sleep 30")
    await trio.sleep(10)
    await first.role.leave()
    ended = await wait(buyer, job)
    assert (ended.state, [a.provider for a in ended.attempts]) == ("succeeded", [first.id, second.id])
    assert sim.contracts.balances[first.wallet.address] == ended.attempts[0].cost > 0
    assert [x.signed.signer for x in buyer.role.discovery.directory.selling()] == [second.id]


@scene
async def test_records_are_renewed_while_a_host_lives_and_expire_after(sim):
    buyer, first, second = await market(sim, PRICE, PRICE)
    await first.crash()
    await trio.sleep(3600)
    await buyer.crash()
    await buyer.start()  # its only configured contact is dead
    assert (await run(buyer, "echo hi")).state == "succeeded"
    assert [x.signed.signer for x in buyer.role.discovery.directory.selling()] == [second.id]


@scene
async def test_a_job_that_needs_its_secret_again_after_a_restart_waits_for_it(sim):
    buyer, host = await market(sim, gpus="h100")
    submit(buyer, "sleep 30")
    await trio.sleep(1)
    job = submit(buyer, "echo hi", secrets={"KEY": "x"})
    await trio.sleep(10)
    await buyer.crash()
    await buyer.start()
    buyer.role.secrets.replace({"someone-else": {"KEY": "theirs"}})
    await trio.sleep(1000)
    assert (view(buyer, job).state, "secret set KEY" in view(buyer, job).reason) == ("paused", True)
    buyer.role.secrets.replace({"": {"KEY": "stored"}})
    assert (await wait(buyer, job)).state == "succeeded"
    assert host.runtime.jobs[-1].task.env["KEY"] == "stored"


@scene
async def test_a_lost_report_of_the_start_costs_no_attempt(sim):
    buyer, host = await market(sim)
    lost = []

    def swallow(source, target, frame):
        if source == host.id and b"Started" in frame and not lost:
            lost.append(frame)
            for stream in list(buyer.network.streams):
                stream.close()
            return []
        return [frame]

    sim.transport.wire = swallow
    job = await run(buyer, "sleep 40")
    assert (job.state, len(job.attempts), bool(lost)) == ("succeeded", 1, True)


@scene
async def test_a_download_that_is_cut_again_and_again_is_not_paid_for_twice(sim):
    buyer, host = await market(sim)
    files = {f"f{n}": bytes([n]) * 10 for n in range(9)}
    buyer.files.data |= {Path("/in", name): data for name, data in files.items()}

    async def cut():
        await trio.sleep(0.015)
        for stream in list(buyer.network.streams):
            stream.close()

    def one_file_a_link(chunk):
        if len(chunk.data) == 10:
            passed.append(chunk)
        if len(passed) < 2:
            return [chunk]
        sim.nursery.start_soon(cut)
        return []

    passed = []
    tamper(sim, host, Started, lambda started: passed.clear() or [started])
    tamper(sim, host, Chunk, one_file_a_link)
    job = await run(
        buyer, ";".join(f"cp {name} $MESH_OUTPUT/{name}" for name in files), dir="/in", out="/out"
    )
    assert (job.state, len(job.attempts), buyer.files.under(Path("/out"))) == ("succeeded", 1, files)


@scene
async def test_a_late_payment_counts_after_a_claim_of_a_later_voucher(sim):
    buyer, host = await market(sim)
    first = submit(buyer, "sleep 30")
    await trio.sleep(4)
    second = submit(buyer, "sleep 30")
    wire, late = sim.transport.wire, []
    tamper(sim, buyer, Payment, lambda payment: [payment] if late else late.append(payment) or [])
    await trio.sleep(5.5)
    sim.transport.wire = wire
    await host.role.channels.settlement.claim()
    assert [len((await wait(buyer, job)).attempts) for job in (first, second)] == [1, 1]


@scene
async def test_two_deposits_at_once_never_pledge_more_than_the_wallet_holds(sim):
    buyer, *_ = await market(sim, 9 * PRICE, 9 * PRICE, gpus="h100", money=12_000_000)
    pledged = []
    tamper(sim, buyer, Fund, lambda fund: pledged.append(fund.deposit.amount) or [fund])
    jobs = [submit(buyer, "sleep 20") for _ in range(2)]
    assert [(await wait(buyer, job)).state for job in jobs] == ["succeeded"] * 2
    assert sum(pledged) <= 12_000_000


@scene
async def test_a_hosts_chain_outage_only_pauses_the_job(sim):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 100")
    await trio.sleep(10)
    accounts = host.role.ledger.accounts
    accounts |= {channel: replace(account, balance=6000) for channel, account in accounts.items()}
    sim.contracts.reachable = False  # before the host has seen the latest top-up
    await trio.sleep(60)
    sim.contracts.reachable = True
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts)) == ("succeeded", 1)


@scene
async def test_jobs_wait_for_their_only_host_to_restart(sim):
    buyer, host = await market(sim, gpus="h100")
    jobs = [submit(buyer, "sleep 30") for _ in range(2)]
    await trio.sleep(15)
    await host.role.leave()
    await host.crash()
    await trio.sleep(60)
    await host.start()
    assert [(await wait(buyer, job)).state for job in jobs] == ["succeeded"] * 2


@scene
async def test_what_a_stopped_attempt_wrote_is_kept_when_no_other_follows(sim):
    buyer, host = await market(sim)
    buyer.files.data[Path("/in/a")] = b"data"
    job = submit(buyer, "cp a $MESH_OUTPUT/b; sleep 100", dir="/in", out="/out")
    await trio.sleep(15)
    await host.role.leave()
    assert "The hosts that matched have gone" in (await wait(buyer, job)).reason
    assert buyer.files.under(Path("/out")) == {"b": b"data"}


@scene
async def test_paid_outputs_outlive_a_crash_of_the_provider(sim):
    buyer, host = await market(sim)
    buyer.files.data[Path("/in/a")] = b"data"
    wire = sim.transport.wire
    tamper(sim, buyer, Fetch, lambda fetch: [])
    job = submit(buyer, "sleep 1; cp a $MESH_OUTPUT/b", dir="/in", out="/out")
    await trio.sleep(15)
    await host.crash()
    sim.transport.wire = wire
    await host.start()
    assert (len((await wait(buyer, job)).attempts), buyer.files.under(Path("/out"))) == (1, {"b": b"data"})
