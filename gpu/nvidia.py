"""NVIDIA GPUs, through NVML."""

from collections.abc import Callable, Sequence

import pynvml
import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.catalogue import identify
from meshpeer.protocol.deals import GpuReading
from meshpeer.protocol.errors import MeshError


class NvidiaGpus:
    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            self.driver: str | None = pynvml.nvmlSystemGetDriverVersion()
            cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
            # By UUID, because CUDA and NVML may number the same cards differently.
            self._cards = {pynvml.nvmlDeviceGetUUID(card): card for card in cards}
            self.devices: Sequence[Gpu] = [
                Gpu(
                    uuid, identify(pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetMemoryInfo(card).total)
                )
                for uuid, card in self._cards.items()
            ]
        except pynvml.NVMLError as error:
            raise MeshError(f"No NVIDIA GPU was found ({error}). Check that nvidia-smi works.") from None

    async def read(self, gpus: Sequence[Gpu]) -> tuple[GpuReading, ...]:
        return await trio.to_thread.run_sync(lambda: tuple(self._read(gpu) for gpu in gpus))

    def _read(self, gpu: Gpu) -> GpuReading:
        card = self._cards[gpu.handle]
        return GpuReading(
            busy_percent=_if_supported(lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu),
            memory_bytes=_if_supported(lambda: pynvml.nvmlDeviceGetMemoryInfo(card).used),
        )


def _if_supported(query: Callable[[], int]) -> int | None:
    try:
        return query()
    except pynvml.NVMLError:
        return None
