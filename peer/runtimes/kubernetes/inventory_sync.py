"""Keeping a provider's stock in step with its cluster."""

import logging

import trio

from meshpeer.peer.provider.inventory import Stock
from meshpeer.peer.runtimes.gpu_benchmarks import Benchmarks, by_kind
from meshpeer.peer.runtimes.kubernetes.runtime import KubernetesRuntime
from meshpeer.protocol.errors import MeshError

log = logging.getLogger(__name__)

MEASURE_AGAIN_S = 600


async def keep_stocked(
    runtime: KubernetesRuntime,
    stock: Stock,
    benchmarks: Benchmarks | None,
    task_status: trio.TaskStatus[None],
) -> None:
    """With `benchmarks`, a new kind of GPU is offered once one of them has been measured."""
    stocked: object = None

    def restock() -> None:
        nonlocal stocked
        speeds = {kind: speed for kind in runtime.widths if benchmarks and (speed := benchmarks.known(kind))}
        devices = [gpu for gpu in runtime.devices if gpu.kind in speeds or not benchmarks]
        if stocked != (stocked := (devices, runtime.widths, len(stock.holders))):
            stock.restock(devices, speeds, runtime.widths)

    runtime.counted = restock
    restock()
    task_status.started()
    while benchmarks:
        for kind, alike in by_kind(runtime.devices).items():
            if not benchmarks.known(kind) and kind in runtime.widths and runtime.widths[kind].free:
                try:
                    await benchmarks.of(alike[:1])
                except MeshError as error:
                    log.error("the %s is not offered: %s", kind.model, error)
                    await trio.sleep(MEASURE_AGAIN_S)
                restock()
        with trio.move_on_after(MEASURE_AGAIN_S):
            await runtime.cluster.changed.wait()
        await trio.sleep(1)
