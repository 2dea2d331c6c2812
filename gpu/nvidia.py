"""NVIDIA GPUs, through NVML."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pynvml as nvml
import trio

from meshpeer.gpu.backend import Gpu, GpuState
from meshpeer.gpu.catalogue import identify
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.leases import GpuReading

# A job's own bad kernel raises these, and the card is still sound.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
THROTTLING = (
    nvml.nvmlClocksEventReasonHwSlowdown
    | nvml.nvmlClocksEventReasonSwThermalSlowdown
    | nvml.nvmlClocksEventReasonHwThermalSlowdown
    | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
)
EVENTS_AT_ONCE = 1000


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """None where this card or driver does not support the query."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None


def _slices(card: Any) -> Iterator[Any]:
    """A card in MIG mode is sold as its slices."""
    mode = _ask(nvml.nvmlDeviceGetMigMode, card)
    if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        yield card
        return
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        if (part := _ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, index)) is not None:
            yield part


class NvidiaGpus:
    def __init__(self) -> None:
        try:
            nvml.nvmlInit()
            self.driver: str | None = nvml.nvmlSystemGetDriverVersion()
            # One card that has fallen off the bus must not take the others off the market.
            found = (
                _ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(nvml.nvmlDeviceGetCount())
            )
            cards = [card for card in found if card is not None]
            # By UUID, because CUDA and NVML may number the same cards differently.
            self._parts = {
                nvml.nvmlDeviceGetUUID(part): (part, card) for card in cards for part in _slices(card)
            }
            self._card_ids = {
                handle: nvml.nvmlDeviceGetUUID(card) for handle, (_, card) in self._parts.items()
            }
            self.devices: Sequence[Gpu] = [self._describe(handle) for handle in self._parts]
        except nvml.NVMLError as error:
            raise MeshError(f"NVML: {error}") from None
        cuda = _ask(nvml.nvmlSystemGetCudaDriverVersion)
        self.cuda: str | None = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
        self._xids: dict[str, int] = {}
        self._reading = threading.Lock()
        self._events = _ask(nvml.nvmlEventSetCreate)
        for card in cards if self._events is not None else ():
            _ask(nvml.nvmlDeviceRegisterEvents, card, nvml.nvmlEventTypeXidCriticalError, self._events)

    def _describe(self, handle: str) -> Gpu:
        part, card = self._parts[handle]
        name, whole = nvml.nvmlDeviceGetName(part), part is card
        name = name if whole or "MIG" in name else f"{name} MIG"
        links = frozenset(
            other
            for other, (peer, _) in self._parts.items()
            if whole
            and other != handle
            and _ask(nvml.nvmlDeviceGetP2PStatus, card, peer, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
            == nvml.NVML_P2P_STATUS_OK
        )
        return Gpu(handle, identify(name, nvml.nvmlDeviceGetMemoryInfo(part).total), "nvidia", links)

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]:
        def survey() -> list[GpuState]:
            with self._reading:
                self._read_events()
                return [self._state(gpu.handle) for gpu in gpus]

        return await trio.to_thread.run_sync(survey, abandon_on_cancel=True)

    def _read_events(self) -> None:
        for _ in range(EVENTS_AT_ONCE if self._events is not None else 0):
            if (event := _ask(nvml.nvmlEventSetWait_v2, self._events, 0)) is None:
                return
            card = _ask(nvml.nvmlDeviceGetUUID, event.device)
            # A fault stays until a restart.
            if card not in self._xids or self._xids[card] in APPLICATION_XIDS:
                self._xids[card] = event.eventData

    def _state(self, handle: str) -> GpuState:
        part, card = self._parts[handle]
        try:
            used = nvml.nvmlDeviceGetMemoryInfo(part).used
        except nvml.NVMLError as error:
            return GpuState(fault=f"it does not answer ({error})")
        rates = _ask(nvml.nvmlDeviceGetUtilizationRates, part)
        reasons = _ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, card)
        uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        reading = GpuReading(
            busy_percent=None if rates is None else min(rates.gpu, 100),
            memory_bytes=used,
            temperature_c=_ask(nvml.nvmlDeviceGetTemperature, card, nvml.NVML_TEMPERATURE_GPU),
            power_mw=_ask(nvml.nvmlDeviceGetPowerUsage, card),
            fan_percent=_ask(nvml.nvmlDeviceGetFanSpeed, card),
            core_mhz=_ask(nvml.nvmlDeviceGetClockInfo, card, nvml.NVML_CLOCK_SM),
            memory_mhz=_ask(nvml.nvmlDeviceGetClockInfo, card, nvml.NVML_CLOCK_MEM),
            throttled=None if reasons is None else bool(reasons & THROTTLING),
            ecc_errors=_ask(nvml.nvmlDeviceGetTotalEccErrors, card, *uncorrected),
            xid=self._xids.get(self._card_ids[handle]),
        )
        fault = None
        if reading.xid is not None and reading.xid not in APPLICATION_XIDS:
            fault = f"Xid error {reading.xid}"
        elif reading.ecc_errors:
            fault = "uncorrected memory errors"
        return GpuState(reading, fault, bool(_ask(nvml.nvmlDeviceGetComputeRunningProcesses, part)))
