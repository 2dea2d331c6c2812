"""Waiting, for a change or for tasks, without polling."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

import trio

Runner = Callable[[], Awaitable[object]]


class Notifier:
    """Wakes the tasks that wait for a change. Check the state, then wait, with no await between."""

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()

    def notify_all(self) -> None:
        self._waiting.unpark_all()

    async def wait(self) -> None:
        await self._waiting.park()

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            await self.wait()


async def race(*runners: Runner) -> None:
    """Run all at once, and cancel the rest when one ends. An error is raised as it is, not in a group."""
    await together(runners, first_wins=True)


async def together(runners: Sequence[Runner], *, first_wins: bool = False, first_fails: bool = False) -> None:
    """Run all at once, and wait for them to end. The first error is raised as it is, not in a group.

    With `first_wins`, the rest are cancelled when one ends. With `first_fails`, they are cancelled when one
    raises an error.
    """
    errors: list[Exception] = []

    async def run(runner: Runner) -> None:
        try:
            await runner()
        except Exception as error:
            errors.append(error)
        if first_wins or (first_fails and errors):
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for runner in runners:
            nursery.start_soon(run, runner)
    if errors:
        raise errors[0]


async def stagger(attempts: Iterable[Callable[[], Awaitable[bool]]], every_s: float) -> bool:
    """Start the attempts in turn, until one succeeds. Returns whether one did.

    The next attempt starts when the one before it has failed, or has run for `every_s`.
    """

    async def run(attempt: Callable[[], Awaitable[bool]], failed: trio.Event) -> None:
        if await attempt():
            nursery.cancel_scope.cancel()
        failed.set()

    async with trio.open_nursery() as nursery:
        for attempt in attempts:
            failed = trio.Event()
            nursery.start_soon(run, attempt, failed)
            with trio.move_on_after(every_s):
                await failed.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
    return nursery.cancel_scope.cancel_called
