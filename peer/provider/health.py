"""Whether the host could run a job now. It makes no bid while it could not."""

import logging
import math

import trio

from meshpeer.peer.interfaces.runtime import Fault, Runtime
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.provider.inventory import GpuInventory
from meshpeer.protocol.text import format_bytes

log = logging.getLogger(__name__)

CHECK_EVERY_S = 5
RECENT_S = 0.5  # a check that is no older than this will do for a bid
# Until a fault is this old, the host answers that it is busy, so that its buyers wait for it.
WAIT_OUT_S = 120


class Health:
    def __init__(self, system: System, runtime: Runtime, inventory: GpuInventory) -> None:
        self.fault: Fault | None = None
        self._system = system
        self._runtime = runtime
        self._inventory = inventory
        self._checked_at = -math.inf
        self._well_at = trio.current_time()
        self._lock = trio.Lock()

    @property
    def is_lasting(self) -> bool:
        return self.fault is not None and trio.current_time() - self._well_at >= WAIT_OUT_S

    def distrust(self) -> None:
        """Have the next bid wait for a new check, as after a lease has failed."""
        self._checked_at = -math.inf

    async def _find_fault(self) -> Fault | None:
        for folder in (self._system.folder, *self._runtime.data_folders):
            space = self._system.files.space(folder)
            if space.is_full:
                left = format_bytes(space.free_bytes)
                return Fault("its disk is full", f"The disk of {folder} has only {left} free. Make room.")
        return await self._runtime.check()

    async def check(self) -> None:
        """Look for a fault, unless we have just done so. The runtime repairs what it can."""
        async with self._lock:
            if trio.current_time() - self._checked_at < RECENT_S:
                return
            fault = await self._find_fault()
            self._checked_at = trio.current_time()
        if self.fault is None:
            self._well_at = self._checked_at
        if fault and not self.fault:
            log.warning("no bid is made: %s", fault.advice)
        elif self.fault and not fault:
            log.info("bidding again")
        self.fault = fault
        self._inventory.pause(fault is not None)
        self._inventory.withdraw("fault", self.is_lasting)

    async def run(self) -> None:
        while True:
            await self.check()
            await trio.sleep(1 if self.fault else CHECK_EVERY_S)
