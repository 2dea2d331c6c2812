"""A job goes on unless there is evidence against it or its host, and a host's word on its end is checked."""

from pathlib import Path

import pytest
import trio
from scenes import PRICE, cut_off, market, run, scene, stdout, submit, tamper, view, wait

from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.provider.running_lease import RunningLease
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.messages import Chunk, Payment
from meshpeer.protocol.money import USDC
from meshpeer.simulations.fakes.runtime import SimJob

WRITES = "echo done; cp in $MESH_OUTPUT/model"


def failures(buyer):
    return sum(standing.failed for standing in buyer.role.host_history.standings.values())


def lease_at(host):
    (lease,) = host.role.running
    return lease


@pytest.mark.parametrize("chain_is_local", [False, True])
@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("seconds", [15, 170])
@scene
async def test_a_job_rides_out_the_buyers_own_outage(sim, seconds, hosts, chain_is_local):
    buyer, *_ = await market(sim, *range(PRICE, PRICE + hosts))
    job = submit(buyer, "train 8", retries=0)
    await trio.sleep(12)
    cut_off(sim, buyer, seconds)
    buyer.chain.reachable = chain_is_local
    await trio.sleep(seconds)
    buyer.chain.reachable = True
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts), failures(buyer)) == ("succeeded", 1, 0)


@scene
async def test_after_a_night_offline_a_job_goes_on_from_its_last_save_and_uses_no_retry(sim):
    buyer, *_ = await market(sim, PRICE, PRICE + 1)
    job = submit(buyer, "train 20 saving", retries=0)
    await trio.sleep(30)
    cut_off(sim, buyer, 8 * 3600)
    buyer.chain.reachable = False
    await trio.sleep(8 * 3600)
    assert (view(buyer, job).state, "online" in view(buyer, job).reason) == ("paused", True)
    buyer.chain.reachable = True
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts), failures(buyer)) == ("succeeded", 2, 0)
    assert len((await stdout(buyer, job)).split()) <= 21 + 2  # a step is redone at most


@scene
async def test_a_laptop_that_sleeps_blames_no_host(sim):
    buyer, first, _ = await market(sim, PRICE, PRICE + 1)
    job = submit(buyer, "train 8", retries=0)
    await trio.sleep(12)
    buyer.clock.skew_ms += 600_000  # it wakes to find that the host has given the lease up
    lease_at(first).stop("unpaid")
    for stream in list(buyer.network.streams):
        stream.cut()
    ended = await wait(buyer, job)
    assert (ended.state, len(ended.attempts), failures(buyer)) == ("succeeded", 2, 0)


@scene
async def test_a_host_that_is_lost_while_others_answer_is_still_blamed_at_once(sim):
    buyer, first, second = await market(sim, PRICE, PRICE + 1)
    submit(buyer, "train 8")
    await trio.sleep(12)
    await first.crash()
    await trio.sleep(8)
    assert (len(second.runtime.jobs), failures(buyer)) == (1, 1)


@pytest.mark.parametrize("cause", ["timeout", "budget"])
@scene
async def test_a_host_that_ends_a_job_early_on_a_false_claim_is_caught(sim, cause):
    buyer, liar, _ = await market(sim, PRICE, PRICE + 1)
    job = submit(buyer, "sleep 60", budget=10**6, timeout_ms=100_000)
    await trio.sleep(20)
    lease_at(liar).stop(cause)
    ended = await wait(buyer, job)
    assert (ended.state, "after only" in ended.attempts[0].reason) == ("succeeded", True)
    assert buyer.role.host_history.standing(liar.id).blame == 8


@scene
async def test_a_job_runs_to_its_budget_on_a_new_host_and_a_quote_tells_of_a_lower_limit(sim):
    buyer, _ = await market(sim, 500 * USDC)
    spec = JobSpec(command=["true"], budget=200 * USDC)
    assert (await buyer.role.quoter.quote(spec)).new_host_limit is None
    limited = spec.model_copy(update={"new_host_limit": 50 * USDC})
    assert (await buyer.role.quoter.quote(limited)).new_host_limit == 50 * USDC
    job = await run(buyer, "sleep 1400", budget=200 * USDC)
    assert (job.state, job.cost > 190 * USDC) == ("succeeded", True)


async def finish_with(sim, buyer, host, trouble):
    """Runs a job whose outputs meet the trouble as they begin to cross."""
    buyer.files.data[Path("/in/in")] = b"weights"
    struck = []

    def strike(chunk):
        if chunk.data != b"weights" or struck:
            return [chunk]
        struck.append(trouble())
        return [chunk]

    tamper(sim, host, Chunk, strike)
    return await run(buyer, WRITES, dir="/in", out="/out")


@scene
async def test_a_host_that_freezes_in_the_download_does_not_make_the_job_run_again(sim):
    buyer, first, _ = await market(sim, PRICE, PRICE + 1)
    job = await finish_with(sim, buyer, first, lambda: cut_off(sim, first, 400))
    assert (job.state, len(job.attempts), buyer.files.data[Path("/out/model")]) == (
        "succeeded",
        1,
        b"weights",
    )


@pytest.mark.parametrize("hours", [1, 25])
@scene
async def test_outputs_that_met_a_full_disk_are_fetched_while_the_host_keeps_them(sim, hours):
    buyer, host = await market(sim)
    job = await finish_with(sim, buyer, host, lambda: setattr(buyer.files, "full", True))
    assert (job.state, f"meshctl fetch {job.id}" in job.reason) == ("failed", True)
    await trio.sleep(3600 * hours)
    buyer.files.full = False
    if hours > 24:
        with pytest.raises(MeshError, match="no longer has"):
            await buyer.role.export(buyer.role.find(job.id))
        return
    for _ in range(2):  # the second time from our own copy
        store, manifest = await buyer.role.export(buyer.role.find(job.id))
        assert [buyer.files.content(store, store, entry) for entry in manifest.files] == [b"weights"]
        await trio.sleep(5)
        assert host.role.leases == {}


@scene
async def test_a_job_outlasts_an_hour_of_full_disk_and_uses_no_retry(sim):
    buyer, _ = await market(sim)
    job = submit(buyer, "train 20 saving", retries=0)
    await trio.sleep(30)
    buyer.files.full = True
    await trio.sleep(3600)
    buyer.files.full = False
    assert ((await wait(buyer, job)).state, failures(buyer)) == ("succeeded", 0)


@scene
async def test_a_job_that_runs_out_of_hosts_delivers_what_its_snapshot_holds(sim):
    buyer, first, _ = await market(sim, PRICE, PRICE + 1)
    job = submit(buyer, "sleep 100", retries=0, out="/out")
    await trio.sleep(5)
    folder = first.runtime.jobs[0].task.folder
    first.files.data |= {folder / "output/part1": b"1", folder / "checkpoint/step": b"1"}
    await trio.sleep(20)
    await first.crash()
    assert ((await wait(buyer, job)).state, buyer.files.under(Path("/out"))) == ("failed", {"part1": b"1"})


@scene
async def test_status_says_why_there_is_no_copy_until_there_is_one(sim):
    buyer, host = await market(sim)
    job = submit(buyer, "sleep 1000")
    await trio.sleep(5)
    model = host.runtime.jobs[0].task.folder / "checkpoint/model.pt"
    host.files.data[model], host.files.writing[model] = b"half", None
    await trio.sleep(70)
    assert view(buyer, job).checkpoint_problem == "model.pt is still being written"
    host.files.writing.clear()
    await trio.sleep(15)
    assert (view(buyer, job).checkpoint_problem, view(buyer, job).checkpoint_bytes) == (None, 4)


@scene
async def test_a_payment_that_is_out_of_sequence_reads_no_chain(sim, monkeypatch):
    buyer, host = await market(sim)
    checked = []
    monkeypatch.setattr(host.role.channels, "confirm", lambda *_: checked.append(1))
    tamper(sim, buyer, Payment, lambda payment: [payment.model_copy(update={"sequence": 99})])
    assert ((await run(buyer, "sleep 20", retries=0)).state, checked) == ("failed", [])


@scene
async def test_a_bug_in_a_lease_still_ends_its_job(sim, monkeypatch):
    async def fail(lease):
        await trio.sleep(5)
        raise RuntimeError("a bug")

    async def note_removal(job):
        removed.append(job)

    (buyer, host), removed = await market(sim), []
    monkeypatch.setattr(RunningLease, "_keep_time", fail)
    monkeypatch.setattr(SimJob, "remove", note_removal)
    await run(buyer, "sleep 100", retries=0)
    assert removed == host.runtime.jobs != []
