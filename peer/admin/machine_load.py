"""How busy this machine's CPUs and RAM are. The names are those of a host's `Report`."""

from typing import NamedTuple

import psutil


class Load(NamedTuple):
    cpus: int
    cpu_busy_ms: int
    ram_bytes: int
    ram_used_bytes: int


def read_load() -> Load:
    ram, cpu = psutil.virtual_memory(), psutil.cpu_times()
    busy_ms = int(1000 * (cpu.user + cpu.nice + cpu.system))
    return Load(psutil.cpu_count() or 1, busy_ms, ram.total, ram.total - ram.available)
