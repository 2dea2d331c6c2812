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
    nodes: tuple[str, ...] = ()  # the device files that a container needs
    pci: str | None = None
    cuda_index: int | None = None  # its number in PCI order, where that is sure to name this card


class GpuState(NamedTuple):
    reading: GpuReading = GpuReading()
    fault: str | None = None
    occupied: bool = False  # some process is on it


class Gpus(Protocol):
    driver: str | None
    cuda: str | None
    devices: Sequence[Gpu]

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]: ...


def _first_indices(count: int) -> str:
    return ",".join(map(str, range(count)))


def visibility(gpus: Sequence[Gpu], *, sees_only_these: bool = False) -> dict[str, str]:
    """Return the variables that show a process these GPUs and no others.

    They hold indices where that is safe, since DeepSpeed and vLLM read CUDA_VISIBLE_DEVICES as integers.
    """
    handles = ",".join(gpu.handle for gpu in gpus)
    if gpus[0].vendor == "amd":  # HIP then reads CUDA's variable as indices into what ROCm lets it see
        return {"ROCR_VISIBLE_DEVICES": handles, "CUDA_VISIBLE_DEVICES": _first_indices(len(gpus))}
    if sees_only_these:
        return {"CUDA_VISIBLE_DEVICES": _first_indices(len(gpus))}
    if any(gpu.cuda_index is None for gpu in gpus):
        return {"CUDA_VISIBLE_DEVICES": handles}
    indices = ",".join(str(gpu.cuda_index) for gpu in gpus)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indices}  # the default is by speed


def without_indices(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs so that `visibility` names them by their handles, which cannot name another card."""
    return [gpu._replace(cuda_index=None) for gpu in gpus]


class _Choice(NamedTuple):
    gpus: list[Gpu]
    links: int  # among those GPUs
    group_size: int  # how many free GPUs the first of them is linked to


def best_linked(free: Sequence[Gpu], count: int) -> list[Gpu]:
    """Choose `count` free GPUs with as many links among them as a greedy search finds.

    Among equally good sets, it prefers the one from the smallest group of linked GPUs.
    """
    if not any(gpu.links for gpu in free):
        return list(free[:count])
    free_handles = {gpu.handle for gpu in free}

    def grow_from(first: Gpu) -> _Choice:
        chosen = [first]
        chosen_handles = {first.handle}
        links = 0
        while len(chosen) < count:
            others = (gpu for gpu in free if gpu.handle not in chosen_handles)
            best = max(others, key=lambda gpu: len(gpu.links & chosen_handles))
            links += len(best.links & chosen_handles)
            chosen.append(best)
            chosen_handles.add(best.handle)
        return _Choice(chosen, links, group_size=len(first.links & free_handles))

    choice = max(map(grow_from, free), key=lambda each: (each.links, -each.group_size))
    return sorted(choice.gpus, key=free.index)


class SimulatedGpus:
    """GPUs that have names but no hardware behind them. Their jobs run on the CPU."""

    def __init__(self, kinds: Sequence[GpuKind]) -> None:
        self.driver: str | None = None
        self.cuda: str | None = None
        self.devices: Sequence[Gpu] = [Gpu(str(index), kind) for index, kind in enumerate(kinds)]
        self.states = {gpu.handle: GpuState() for gpu in self.devices}  # a simulation may change these
        self.load: Callable[[str], float] | None = None  # from 0 to 1; without it, every reading is unknown

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]:
        if self.load is None:
            return [self.states[gpu.handle] for gpu in gpus]
        return [GpuState(reading=_simulated_reading(gpu.kind, self.load(gpu.handle))) for gpu in gpus]


def _simulated_reading(kind: GpuKind, load: float) -> GpuReading:
    """Invent a reading for this load, so that a devnet's dashboard has something to draw."""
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
