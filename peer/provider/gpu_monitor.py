"""Reading the GPUs' health, and keeping the inventory up to date with it."""

import logging
from collections.abc import Callable, Sequence

import trio

from meshpeer.gpu.backend import Gpu, GpuState
from meshpeer.peer.provider.backends import Backends
from meshpeer.peer.provider.inventory import GpuInventory

log = logging.getLogger(__name__)

ANSWER_S = 10
SURVEY_EVERY_S = 2
IDLE_SURVEY_EVERY_S = 10


class GpuMonitor:
    def __init__(self, inventory: GpuInventory, backends: Backends) -> None:
        self.inventory = inventory
        self._backends = backends

    async def survey(self, gpus: Sequence[Gpu]) -> list[GpuState]:
        """Read the state of these GPUs now."""
        found: dict[Gpu, GpuState] = {}
        for backend in self._backends.all:
            its_gpus = [gpu for gpu in gpus if self._backends.for_family(gpu.kind.family) is backend]
            if not its_gpus:
                continue
            states = [GpuState(fault="its driver hangs")] * len(its_gpus)
            with trio.move_on_after(ANSWER_S):
                states = await backend.gpus.survey(its_gpus)
            self.inventory.observe(its_gpus, states)
            found.update(zip(its_gpus, states, strict=True))
        return [found[gpu] for gpu in gpus]

    async def release(self, lease: str, gpus: Sequence[Gpu]) -> list[str]:
        """Put a lease's GPUs back on sale, and return their faults.

        They are read first, so that a GPU on which a process lingers is not offered.
        """
        states = await self.survey(gpus)
        self.inventory.release(lease)
        return [state.fault for state in states if state.fault]

    async def run(self, fail_lease: Callable[[str, str], None]) -> None:
        """Survey all GPUs regularly. `fail_lease` gets the id of a lease whose GPU failed, and the fault."""
        inventory = self.inventory
        while True:
            await self._wait_for_next_survey()
            before = dict(inventory.states)
            devices = inventory.devices
            for gpu, state in zip(devices, await self.survey(devices), strict=True):
                if state.fault and not before[gpu.handle].fault:
                    log.error("GPU %s has failed: %s", gpu.handle, state.fault)
                if state.fault and gpu.handle in inventory.holders:
                    fail_lease(inventory.holders[gpu.handle], state.fault)

    async def _wait_for_next_survey(self) -> None:
        inventory = self.inventory
        if inventory.holders or any(state.occupied for state in inventory.states.values()):
            await trio.sleep(SURVEY_EVERY_S)
        else:
            with trio.move_on_after(IDLE_SURVEY_EVERY_S):
                await inventory.changed.wait()
