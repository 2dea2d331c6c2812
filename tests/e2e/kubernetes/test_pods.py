"""The runtime alone on the cluster: what outlives a job, and who can hear or talk to its pod."""

import os
import socket
import ssl
from contextlib import closing, suppress

import pytest
import trio
from watched import Watched

from meshpeer.peer.folders.selection import Place
from meshpeer.peer.interfaces.runtime import JOB_FOLDERS
from meshpeer.peer.runtimes.kubernetes import pod_rpc
from meshpeer.protocol.errors import LinkLost
from meshpeer.protocol.messages import Done

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(300)]

WRITE = "echo w | tee kept $MESH_OUTPUT/kept $MESH_CHECKPOINT/kept"
# Each of these is smaller than the pod agent, so the kernel kills the pod agent and the whole container ends.
# Under cgroup v2 any lack of RAM does that.
MANY_SMALL = "while :; do (head -c 8000000 /dev/zero; sleep 999) | tail & sleep 0.02; done"
MANY_FILES = "n=0; while :; do n=$((n+1)); head -c 50000000 /dev/zero >{}/part$n; done"
ENDS = {
    "one process takes the RAM": ("tail /dev/zero", "out_of_memory"),
    "the container is killed for RAM": (MANY_SMALL, "out_of_memory"),
    "the outputs fill the disk": (MANY_FILES.format("$MESH_OUTPUT"), "disk_full"),
    "temporary files fill the disk": (MANY_FILES.format("/tmp"), "disk_full"),
    "one file is allocated at once": ("exec fallocate -l 40G big", "disk_full"),
    "the job kills its parent": ("kill -9 $PPID; sleep 999", "host_stopped"),
}
ALL_PROTOCOLS = 3


@pytest.fixture
async def runtime(cluster, tmp_path):
    async with cluster.runtime(tmp_path, ram_per_gpu="150MB", disk_per_gpu="60MB") as opened:
        yield opened


def paths(manifest):
    return {entry.path for entry in manifest.entries}


async def copied(runtime, root):
    listing = await runtime.files.listing(Place(root), known={})
    return paths(await runtime.files.copy(Place(root), listing, root.parent / "store"))


@pytest.mark.parametrize("how", ENDS)
async def test_all_three_folders_outlive_the_job(runtime, nursery, tmp_path, how):
    script, cause = ENDS[how]
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", f"{WRITE}; {script}")
    await job.ended.wait()
    assert job.exit.cause == cause
    assert (tmp_path / "output/kept").read_text() == "w\n"
    for name in JOB_FOLDERS:
        assert b"kept" in await copied(runtime, tmp_path / name)


async def test_a_burst_of_writes_does_not_get_the_pod_evicted(runtime, nursery, tmp_path):
    burst = "for n in 1 2 3 4 5 6 7 8; do fallocate -l 100M /tmp/$n & done; sleep 999"
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", f"{WRITE}; {burst}")
    await job.ended.wait()
    await trio.sleep(25)  # the kubelet looks for pods to evict every 10 s
    assert job.exit.cause == "disk_full"
    assert b"kept" in await copied(runtime, tmp_path / "work")


async def test_a_job_that_died_while_the_provider_was_away_keeps_its_outputs(cluster, nursery, tmp_path):
    async with cluster.runtime(tmp_path, ram_per_gpu="150MB") as first:
        job = await Watched().start(nursery, first, tmp_path, "sh", "-c", f"{WRITE}; {MANY_SMALL}")
        pod = first._pods.pop(job.lease)  # so that it is not released
        await job.lines(1)
        await pod.until_ended()
        job.scope.cancel()
    (tmp_path / "output/kept").unlink(missing_ok=True)
    async with cluster.runtime(tmp_path) as second:
        _, job.job = (await second.adopt({job.lease: tmp_path}))[job.lease]
        await job.watch(nursery).result()
    assert (job.exit.cause, (tmp_path / "output/kept").read_text()) == ("out_of_memory", "w\n")


async def test_nothing_crosses_the_network_in_the_clear(runtime, nursery, tmp_path):
    word, heard = os.urandom(8).hex(), bytearray()

    async def capture(tap):
        with suppress(trio.ClosedResourceError):
            while True:
                heard.extend(await tap.recv(2**17))

    script = "echo $KEY | tee index.html $MESH_OUTPUT/f; httpd -p 8000; echo up; sleep 999"
    with trio.socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS)) as tap:
        nursery.start_soon(capture, tap)
        job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", script, env={"KEY": word})
        assert await job.lines(2) == [word, "up"]
        async with await job.job.connect(8000) as stream:
            await stream.send_all(f"GET /?{word} HTTP/1.0\r\n\r\n".encode())
            await stream.send_eof()
            assert word.encode() in b"".join([data async for data in stream])
        job.job.signal("kill")
        await job.result()
    assert (tmp_path / "output/f").read_text() == f"{word}\n"
    assert socket.inet_aton(runtime._pods[job.lease].found["status"]["podIP"]) in heard
    assert word.encode() not in heard


async def test_a_pod_and_its_provider_accept_only_each_other(runtime, nursery, tmp_path):
    pods = []
    for name in "ab":
        (tmp_path / name).mkdir()
        job = await Watched().start(nursery, runtime, tmp_path / name, "sleep", "999")
        pods.append(runtime._pods[job.lease])
    ip = pods[0].found["status"]["podIP"]
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    other_key = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    other_key.check_hostname, other_key.verify_mode = False, ssl.CERT_NONE
    other_key.load_cert_chain(tmp_path / "b/tls/identity.pem")

    async def greet(port, context):
        with closing(await pod_rpc.call(ip, port, context, Done())) as link:
            return await link.receive(Done)

    for port in (pod_rpc.POD_AGENT_PORT, pod_rpc.FILES_PORT):
        assert await greet(port, pods[0]._tls) == Done()
        for context in (anonymous, other_key):
            with pytest.raises(LinkLost):
                await greet(port, context)
        with pytest.raises(LinkLost, match="handshake"):  # the provider expects the other pod
            await greet(port, pods[1]._tls)
