"""The interface to a host's GPUs, and its simulated form."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from meshpeer.protocol.deals import GpuReading
from meshpeer.protocol.records import GpuKind


class Gpu(NamedTuple):
    handle: str  # what CUDA_VISIBLE_DEVICES calls it
    kind: GpuKind


class Gpus(Protocol):
    driver: str | None
    devices: Sequence[Gpu]

    async def read(self, gpus: Sequence[Gpu]) -> tuple[GpuReading, ...]: ...


class SimulatedGpus:
    """Names with no hardware behind them: jobs run on the CPU, and there is nothing to measure."""

    def __init__(self, kinds: Sequence[GpuKind]) -> None:
        self.driver: str | None = None
        self.devices: Sequence[Gpu] = [Gpu(str(index), kind) for index, kind in enumerate(kinds)]

    async def read(self, gpus: Sequence[Gpu]) -> tuple[GpuReading, ...]:
        return ()
