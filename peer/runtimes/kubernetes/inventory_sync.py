"""Keeping a provider's inventory in step with its cluster."""

import logging

import trio

from meshpeer.peer.provider.inventory import GpuInventory
from meshpeer.peer.runtimes.gpu_benchmarks import Benchmarks, by_kind
from meshpeer.peer.runtimes.kubernetes.runtime import KubernetesRuntime
from meshpeer.protocol.errors import MeshError

log = logging.getLogger(__name__)

MEASURE_AGAIN_S = 600


async def sync_inventory(
    runtime: KubernetesRuntime,
    inventory: GpuInventory,
    benchmarks: Benchmarks | None,
    task_status: trio.TaskStatus[None],
) -> None:
    """Keep the inventory equal to the cluster's GPUs.

    With `benchmarks`, a new kind of GPU is offered only after one of them has been measured.
    """
    synced: object = None

    def replace_gpus() -> None:
        nonlocal synced
        speeds = {}
        if benchmarks:
            speeds = {kind: speed for kind in runtime.widths if (speed := benchmarks.known(kind))}
        devices = [gpu for gpu in runtime.devices if gpu.kind in speeds or not benchmarks]
        previous = synced
        synced = (devices, runtime.widths, len(inventory.holders))
        if previous != synced:
            inventory.replace_gpus(devices, speeds, runtime.widths)

    runtime.counted = replace_gpus
    replace_gpus()
    task_status.started()
    while benchmarks:
        for kind, alike in by_kind(runtime.devices).items():
            if not benchmarks.known(kind) and kind in runtime.widths and runtime.widths[kind].free:
                try:
                    await benchmarks.of(alike[:1])
                except MeshError as error:
                    log.error("the %s is not offered: %s", kind.model, error)
                    await trio.sleep(MEASURE_AGAIN_S)
                replace_gpus()
        with trio.move_on_after(MEASURE_AGAIN_S):
            await runtime.cluster.changed.wait()
        await trio.sleep(1)
