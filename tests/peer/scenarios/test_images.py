"""Hosts that cannot run a job's image."""

import os
from pathlib import Path

import pytest
import trio
from scenes import PRICE, log_of, market, run, scene

from meshpeer.market.pricing import PriceList
from meshpeer.peer.buyer.job.reusable import reusable_of
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.interfaces.runtime import UnsuitableImage, WrongArchitecture
from meshpeer.protocol import limits
from meshpeer.simulations import simulator
from meshpeer.simulations.fakes.files import SimSink


async def container_hosts(sim, count):
    buyer, *hosts = await market(sim, *(PRICE + number for number in range(count)))
    for host in hosts:
        host.runtime.name = "container"
    return buyer, hosts


async def restart(buyer, hosts):
    """So that the buyer has their new records."""
    for node in (*hosts, buyer):
        await node.crash()
        await node.start()
        await trio.sleep(1)


def refuse_images(host, error, pulls):
    async def pull(*_):
        pulls.append(host)
        raise error

    host.runtime.pull = pull


@scene
async def test_the_job_goes_to_a_host_that_takes_its_image_with_no_retry_and_no_blame(sim):
    buyer, hosts = await container_hosts(sim, 2)
    await restart(buyer, hosts)
    pulls = []
    refuse_images(hosts[0], UnsuitableImage("the image is over its limit"), pulls)
    job = await run(buyer, "echo hi", image="large:1", retries=0)
    assert (job.state, [attempt.provider for attempt in job.attempts]) == ("succeeded", [hosts[1].id])
    assert (pulls, buyer.role.host_history.standing(hosts[0].id).failed) == ([hosts[0]], 0)


@scene
async def test_two_hosts_with_the_wrong_cpu_rule_out_all_that_have_it(sim, monkeypatch):
    buyer, hosts = await container_hosts(sim, 4)
    pulls = []
    for host, arch in zip(hosts, ["arm64", "arm64", "arm64", "amd64"], strict=True):
        monkeypatch.setattr(simulator, "MACHINE", simulator.MACHINE.model_copy(update={"arch": arch}))
        await restart(buyer, [host])
        if arch == "arm64":
            refuse_images(host, WrongArchitecture("the image is for amd64"), pulls)
    job = await run(buyer, "echo hi", image="x86:1")
    assert ([attempt.provider for attempt in job.attempts], len(pulls)) == ([hosts[3].id], 2)
    nowhere = await run(buyer, "echo hi", image="x86:1", arch="arm64")
    assert "3 for not taking the image (the image is for amd64)" in nowhere.reason
    assert (nowhere.cause, nowhere.cost) == ("no_host", 0)


@scene
async def test_a_host_that_restricts_images_loses_a_job_with_one_unless_it_is_far_cheaper(sim):
    buyer, (cheap, dear) = await container_hosts(sim, 2)
    dear.runtime.runs_image_user = True
    await restart(buyer, [cheap, dear])
    assert (await run(buyer, "echo hi", image="tool:1")).attempts[0].provider == dear.id
    both = await buyer.role.quoter.quote(JobSpec(command=["true"], image="tool:1", nodes=2))
    assert both.problem is None
    dear.role.inventory.reprice(PriceList(3 * PRICE))
    failed = await run(buyer, "exit 126", image="tool:1")
    assert failed.attempts[-1].provider == cheap.id
    assert b"as a user other than root" in await log_of(buyer, failed.id)


@scene
async def test_a_job_leaves_a_host_that_cannot_read_its_images_entrypoint(sim):
    buyer, hosts = await container_hosts(sim, 1)
    await restart(buyer, hosts)

    async def image_config(image, lease):
        raise UnsuitableImage("its registry is out of reach")

    hosts[0].runtime.image_config = image_config
    job = await run(buyer, "echo hi", image="tool:1", keep_entrypoint=True)
    assert ("its registry is out of reach" in job.reason, job.cost) == (True, 0)


def pull_slowly(host, seconds):
    """The host then has each image that it has pulled."""
    held = set()

    async def pull(image, *_):
        await trio.sleep(0 if image in held else seconds)
        held.add(image)
        return image

    host.runtime.pull = pull
    host.runtime.has_image = held.__contains__


@scene
async def test_a_host_that_has_the_image_wins_and_tells_only_those_who_may_know(sim):
    buyer, other, cheap, dear = await market(sim, PRICE, PRICE + PRICE // 50, buyers=2)
    for host in (cheap, dear):
        host.runtime.name = "container"
        pull_slowly(host, 300)
    await restart(buyer, [cheap, dear, other])
    cheap.role.drain(True)
    await run(buyer, "echo hi", image="public:1")
    await run(buyer, "echo hi", image="private:1", registry_login="me:hush")
    cheap.role.drain(False)
    await restart(buyer, [other])

    async def savings(asker, image):
        spec = JobSpec(command=["true"], image=image)
        quote = await asker.role.quoter.quote(spec, reusable=reusable_of(spec, None, None))
        return {each.host: each.bid.saves_pull_ms for each, _ in quote.bids}

    has_it, lacks_it = {cheap.id: 0, dear.id: 300_000}, {cheap.id: 0, dear.id: 0}
    assert [await savings(asker, "private:1") for asker in (buyer, other)] == [has_it, lacks_it]
    assert (await run(other, "echo hi", image="public:1")).attempts[0].provider == dear.id


@pytest.mark.parametrize(("pull_s", "within_s"), [(30, 33), (10, 25)])
@scene
async def test_the_upload_crosses_while_the_image_is_pulled(sim, monkeypatch, pull_s, within_s):
    buyer, hosts = await container_hosts(sim, 1)
    await restart(buyer, hosts)
    await run(buyer, "echo hi")
    pull_slowly(hosts[0], pull_s)
    buyer.files.data |= {Path(f"/data/{number}"): os.urandom(limits.MIB) for number in range(20)}
    write = SimSink.write

    async def write_slowly(sink, data):
        await trio.sleep(len(data) / limits.MIB)
        await write(sink, data)

    monkeypatch.setattr(SimSink, "write", write_slowly)
    began = trio.current_time()
    job = await run(buyer, "echo hi", image="large:1", dir="/data")
    assert (job.state, 20 < trio.current_time() - began < within_s) == ("succeeded", True)
