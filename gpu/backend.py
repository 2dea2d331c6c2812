"""The interface to a host's GPUs, and its simulated form."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from meshpeer.protocol.deals import GpuReading
from meshpeer.protocol.records import GpuKind


class Gpu(NamedTuple):
    handle: str  # what the vendor's *_VISIBLE_DEVICES calls it
    kind: GpuKind
    vendor: Literal["nvidia", "amd"] | None = None
    links: frozenset[str] = frozenset()  # the GPUs that it reaches by NVLink or XGMI
    nodes: tuple[str, ...] = ()  # device files that a container needs, where no toolkit supplies them
    pci: str | None = None


class GpuState(NamedTuple):
    reading: GpuReading = GpuReading()
    fault: str | None = None
    occupied: bool = False  # some process is on it


class Gpus(Protocol):
    driver: str | None
    cuda: str | None
    devices: Sequence[Gpu]

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]: ...


def visibility(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The variables that show a process these GPUs and no others."""
    handles = ",".join(gpu.handle for gpu in gpus)
    if gpus[0].vendor == "amd":  # HIP then reads CUDA's variable as indices into what ROCm lets it see
        return {"ROCR_VISIBLE_DEVICES": handles, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus))))}
    return {"CUDA_VISIBLE_DEVICES": handles}


def best_linked(free: Sequence[Gpu], count: int) -> list[Gpu]:
    """A set with as many links among it as we find, from the smallest island that will do."""
    handles = {gpu.handle for gpu in free}

    def grown_from(first: Gpu) -> tuple[int, int, list[Gpu]]:
        chosen, names, links = [first], {first.handle}, 0
        while len(chosen) < count:
            chosen.append(max((g for g in free if g.handle not in names), key=lambda g: len(g.links & names)))
            links += len(chosen[-1].links & names)
            names.add(chosen[-1].handle)
        return links, -len(first.links & handles), chosen

    if not any(gpu.links for gpu in free):
        return list(free[:count])
    return sorted(max(map(grown_from, free), key=lambda option: option[:2])[2], key=free.index)


class SimulatedGpus:
    """Names with no hardware behind them. Jobs run on the CPU, and every reading is unknown."""

    def __init__(self, kinds: Sequence[GpuKind]) -> None:
        self.driver: str | None = None
        self.cuda: str | None = None
        self.devices: Sequence[Gpu] = [Gpu(str(index), kind) for index, kind in enumerate(kinds)]
        self.states = {gpu.handle: GpuState() for gpu in self.devices}  # a simulation may change these

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]:
        return [self.states[gpu.handle] for gpu in gpus]
