"""Which CPU cores go with each GPU. A job that sees only its own cores sizes its thread pools to them."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path


def _place_of(cpu: int) -> tuple[int, int, int]:
    with suppress(OSError, ValueError):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        socket = int((topology / "physical_package_id").read_text())
        return socket, int((topology / "core_id").read_text()), cpu
    return 0, cpu, cpu


def machine_cpus() -> list[int]:
    """List the machine's CPUs, so that the threads of one core, and the cores of one socket, are adjacent."""
    return sorted(os.sched_getaffinity(1), key=_place_of)  # init's, since ours may have been narrowed


def cpus_of_gpus(cpus: Sequence[int], gpu_count: int, positions: Iterable[int]) -> list[int]:
    """Return the CPUs of the GPUs at those positions. If they do not divide evenly, neighbours share one."""
    chosen: set[int] = set()
    for position in positions:
        first = position * len(cpus) // gpu_count
        end = math.ceil((position + 1) * len(cpus) / gpu_count)
        chosen.update(cpus[first:end])
    return sorted(chosen)
