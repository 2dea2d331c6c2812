"""The interface to a host's GPUs, and its simulated form."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from meshpeer.protocol.leases import GpuReading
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
    """Names with no hardware behind them. Jobs run on the CPU."""

    def __init__(self, kinds: Sequence[GpuKind]) -> None:
        self.driver: str | None = None
        self.cuda: str | None = None
        self.devices: Sequence[Gpu] = [Gpu(str(index), kind) for index, kind in enumerate(kinds)]
        self.states = {gpu.handle: GpuState() for gpu in self.devices}  # a simulation may change these
        self.load: Callable[[str], float] | None = None  # from 0 to 1; without it, every reading is unknown

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]:
        if (load := self.load) is None:
            return [self.states[gpu.handle] for gpu in gpus]
        return [GpuState(reading=_made_up(gpu.kind, load(gpu.handle))) for gpu in gpus]


def _made_up(kind: GpuKind, load: float) -> GpuReading:
    """So that a devnet has something to draw."""
    return GpuReading(
        busy_percent=round(100 * load),
        memory_bytes=round(kind.vram_bytes * 0.7 * load),
        temperature_c=round(32 + 40 * load),
        power_mw=round(70_000 + 530_000 * load),
        fan_percent=round(25 + 50 * load),
        core_mhz=round(350 + 1600 * load),
        memory_mhz=2600,
        throttled=False,
        ecc_errors=0,
    )
