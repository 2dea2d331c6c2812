"""Waiting for a change without polling."""

from collections.abc import Awaitable, Callable

import trio


class Bell:
    """Wakes whoever is waiting when it rings. Check the state, then wait, with no await between."""

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()

    def ring(self) -> None:
        self._waiting.unpark_all()

    async def wait(self) -> None:
        await self._waiting.park()

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            await self.wait()


async def race(*runners: Callable[[], Awaitable[object]]) -> None:
    """Run all until one ends. Its error is raised as it is, not in a group."""
    errors: list[Exception] = []

    async def run(runner: Callable[[], Awaitable[object]]) -> None:
        try:
            await runner()
        except Exception as error:
            errors.append(error)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for runner in runners:
            nursery.start_soon(run, runner)
    if errors:
        raise errors[0]
