"""Real provers, which take as much virtual time as a card of the given speed and size would."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.plan import Product, simulated_claim
from meshpeer.gpu.proof.prover import Prover
from meshpeer.gpu.proof.prover_group import Worker
from meshpeer.gpu.proof.reference import Kernel, NumpyKernel

READ_ALL_S = 0.03


class SimCards:
    """A host's real GPUs. `speed` and `vram` are shares of what it claims, so below 1 it cheats."""

    def __init__(self) -> None:
        self.speed = 1.0
        self.vram = 1.0  # data that does not fit must be computed again for each sweep
        self.cards: int | None = None  # if fewer than are leased, they take turns
        self.kernel: type[Kernel] = NumpyKernel
        self.challenges = 0

    @asynccontextmanager
    async def open(self, gpus: Sequence[Gpu], backend: str) -> AsyncIterator[Sequence[Worker]]:
        self.challenges += 1
        turns = trio.Semaphore(self.cards or len(gpus))
        ops_per_s = self.speed * simulated_claim(gpus[0].kind).ops_per_s
        yield [SimWorker(Prover(self.kernel(), n), turns, ops_per_s, self.vram) for n in range(len(gpus))]


class SimWorker:
    def __init__(self, prover: Prover, turns: trio.Semaphore, ops_per_s: float, vram: float) -> None:
        self._prover = prover
        self._turns = turns
        self._ops_per_s = ops_per_s
        self._vram = vram
        self._fill_s = 0.0

    async def call(self, method: str, *arguments: object) -> Any:
        took_s = arguments[0].ops / self._ops_per_s if isinstance(arguments[0], Product) else 0
        if method == "fill":
            self._fill_s = took_s
        elif method == "sweep":
            took_s = READ_ALL_S + (1 - self._vram) * self._fill_s
        async with self._turns:
            await trio.sleep(took_s)
        return None if method == "warm" else getattr(self._prover, method)(*arguments)
