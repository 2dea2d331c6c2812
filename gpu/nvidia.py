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
CONTROL_FILES = "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"


def _try_query(query: Callable[..., Any], *arguments: object) -> Any:
    """Run an NVML query. Returns None if this card or driver does not support it."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None


def _slices(card: Any) -> Iterator[Any]:
    """Yield the parts of a card that are sold: its slices in MIG mode, or else the whole card."""
    mode = _try_query(nvml.nvmlDeviceGetMigMode, card)
    if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        yield card
        return
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        part = _try_query(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, index)
        if part is not None:
            yield part


def _has_nvlink(card: Any, other: Any) -> bool:
    status = _try_query(nvml.nvmlDeviceGetP2PStatus, card, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
    return bool(status == nvml.NVML_P2P_STATUS_OK)


def _cuda_indices(cards: Sequence[Any]) -> dict[str, int]:
    """Number the cards by UUID, as CUDA does in PCI order. Returns nothing if we cannot be sure of that."""
    places = {nvml.nvmlDeviceGetUUID(card): _try_query(nvml.nvmlDeviceGetPciInfo, card) for card in cards}
    has_slices = any(next(_slices(card), None) is not card for card in cards)
    if has_slices or None in places.values() or len(cards) != nvml.nvmlDeviceGetCount():
        return {}
    in_order = sorted(places, key=lambda uuid: (places[uuid].domain, places[uuid].bus, places[uuid].device))
    return {uuid: index for index, uuid in enumerate(in_order)}


def _device_files(card: Any) -> tuple[str, ...]:
    """List the card's device files, so that a container can ask for them by name.

    systemd knows nothing of those that NVIDIA's toolkit adds, and `systemctl daemon-reload` takes them away.
    """
    minor = _try_query(nvml.nvmlDeviceGetMinorNumber, card)
    return () if minor is None else (f"/dev/nvidia{minor}", *CONTROL_FILES)


class NvidiaGpus:
    def __init__(self) -> None:
        try:
            nvml.nvmlInit()
            self.driver: str | None = nvml.nvmlSystemGetDriverVersion()
            # One card that has fallen off the bus must not take the others off the market.
            found = (
                _try_query(nvml.nvmlDeviceGetHandleByIndex, index)
                for index in range(nvml.nvmlDeviceGetCount())
            )
            cards = [card for card in found if card is not None]
            # The key is the UUID, because CUDA and NVML may number the same cards differently.
            self._parts = {
                nvml.nvmlDeviceGetUUID(part): (part, card) for card in cards for part in _slices(card)
            }
            self._card_ids = {
                handle: nvml.nvmlDeviceGetUUID(card) for handle, (_, card) in self._parts.items()
            }
            self._cuda_indices = _cuda_indices(cards)
            self.devices: Sequence[Gpu] = [self._describe(handle) for handle in self._parts]
        except nvml.NVMLError as error:
            raise MeshError(f"NVML: {error}") from None
        cuda = _try_query(nvml.nvmlSystemGetCudaDriverVersion)
        self.cuda: str | None = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
        self._xids: dict[str, int] = {}
        self._reading = threading.Lock()
        self._events = _try_query(nvml.nvmlEventSetCreate)
        if self._events is not None:
            for card in cards:
                _try_query(
                    nvml.nvmlDeviceRegisterEvents, card, nvml.nvmlEventTypeXidCriticalError, self._events
                )

    def _describe(self, handle: str) -> Gpu:
        part, card = self._parts[handle]
        name = nvml.nvmlDeviceGetName(part)
        is_whole_card = part is card
        if not is_whole_card and "MIG" not in name:
            name = f"{name} MIG"
        links = frozenset(
            other
            for other, (peer, _) in self._parts.items()
            if is_whole_card and other != handle and _has_nvlink(card, peer)
        )
        kind = identify(name, nvml.nvmlDeviceGetMemoryInfo(part).total)
        return Gpu(
            handle, kind, "nvidia", links, _device_files(card), cuda_index=self._cuda_indices.get(handle)
        )

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]:
        def survey() -> list[GpuState]:
            with self._reading:
                self._read_events()
                return [self._state(gpu.handle) for gpu in gpus]

        return await trio.to_thread.run_sync(survey, abandon_on_cancel=True)

    def _read_events(self) -> None:
        if self._events is None:
            return
        for _ in range(EVENTS_AT_ONCE):
            event = _try_query(nvml.nvmlEventSetWait_v2, self._events, 0)
            if event is None:
                return
            card = _try_query(nvml.nvmlDeviceGetUUID, event.device)
            # A card's own fault is never overwritten, so it stays until the provider restarts.
            if card not in self._xids or self._xids[card] in APPLICATION_XIDS:
                self._xids[card] = event.eventData

    def _state(self, handle: str) -> GpuState:
        part, card = self._parts[handle]
        try:
            used = nvml.nvmlDeviceGetMemoryInfo(part).used
        except nvml.NVMLError as error:
            return GpuState(fault=f"it does not answer ({error})")
        rates = _try_query(nvml.nvmlDeviceGetUtilizationRates, part)
        reasons = _try_query(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, card)
        uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        reading = GpuReading(
            busy_percent=None if rates is None else min(rates.gpu, 100),
            memory_bytes=used,
            temperature_c=_try_query(nvml.nvmlDeviceGetTemperature, card, nvml.NVML_TEMPERATURE_GPU),
            power_mw=_try_query(nvml.nvmlDeviceGetPowerUsage, card),
            fan_percent=_try_query(nvml.nvmlDeviceGetFanSpeed, card),
            core_mhz=_try_query(nvml.nvmlDeviceGetClockInfo, card, nvml.NVML_CLOCK_SM),
            memory_mhz=_try_query(nvml.nvmlDeviceGetClockInfo, card, nvml.NVML_CLOCK_MEM),
            throttled=None if reasons is None else bool(reasons & THROTTLING),
            ecc_errors=_try_query(nvml.nvmlDeviceGetTotalEccErrors, card, *uncorrected),
            xid=self._xids.get(self._card_ids[handle]),
        )
        fault = None
        if reading.xid is not None and reading.xid not in APPLICATION_XIDS:
            fault = f"Xid error {reading.xid}"
        elif reading.ecc_errors:
            fault = "uncorrected memory errors"
        processes = _try_query(nvml.nvmlDeviceGetComputeRunningProcesses, part)
        return GpuState(reading, fault, occupied=bool(processes))
