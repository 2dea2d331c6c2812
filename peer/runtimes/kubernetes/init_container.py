"""A pod's first container. It answers the GPU challenge, and copies Python for the job's container."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import trio

from meshpeer.gpu.amd import AmdGpus
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.runtimes.kubernetes import pod_rpc
from meshpeer.peer.runtimes.kubernetes.pod_rpc import Call, Leave, ProbeNetworkPolicy, Prove, Result
from meshpeer.protocol import limits
from meshpeer.protocol.errors import Refused
from meshpeer.protocol.messages import Done

PROBE_S = 0.5
PROBES = 10  # a network policy can take a moment to reach a new pod


async def _prove(link: Link, request: Prove) -> None:
    from meshpeer.gpu.proof.workers import open_workers  # most leases are not challenged

    gpu = request.cards.gpus[request.index]
    if gpu.vendor == "amd":  # /sys shows all of the node's GPUs, and Vulkan picks one by its address
        in_pod = [each for each in AmdGpus().devices if all(map(os.path.exists, each.nodes))]
        gpu = in_pod[request.index]
    async with open_workers([gpu], request.backend, request.index) as (worker,):
        while True:
            call = await link.receive(Call, within_s=limits.CHALLENGE_STEP_S)
            value = await worker.call(*pickle.loads(call.pickled))
            await link.send(Result(value=value))


async def _reaches(ip: str, port: int) -> bool:
    with trio.move_on_after(PROBE_S), suppress(OSError):
        stream = await trio.open_tcp_stream(ip, port)
        stream.socket.close()
        return True
    return False


async def _probe_network_policy(link: Link, request: ProbeNetworkPolicy) -> None:
    provider = pod_rpc.caller_ip(link)
    for _ in range(PROBES):
        if not await _reaches(provider, request.port):
            await link.send(Done())
            return
        await trio.sleep(PROBE_S)
    raise Refused("its cluster does not enforce network policies")


def _is_root_of_node() -> bool:
    """A cluster that has user namespaces turned off drops the request for one, and says nothing."""
    first_inside, first_outside = Path("/proc/self/uid_map").read_text().split()[:2]
    return os.geteuid() == 0 and first_inside == first_outside


def main() -> None:
    if _is_root_of_node():
        sys.exit("its cluster gave it no user namespace")
    # The bundle is built by a separate process, so that it holds only what the pod agent imports.
    python_bundle = subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.python_bundle", pod_rpc.PYTHON_BUNDLE]
    )

    async def leave(link: Link, request: Leave) -> None:
        if await trio.to_thread.run_sync(python_bundle.wait):
            raise Refused("meshpeer's image could not set the pod up")
        await pod_rpc.leave(link, request)

    trio.run(
        lambda: pod_rpc.serve(
            pod_rpc.INIT_PORT, {Prove: _prove, ProbeNetworkPolicy: _probe_network_policy, Leave: leave}
        )
    )
    sys.exit("The provider has gone.")


if __name__ == "__main__":
    main()
