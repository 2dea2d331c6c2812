"""Cancelling a job while it waits."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from meshpeer.peer.buyer.job.model import Interrupted, Job


class Cancellation:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._wait: trio.CancelScope | None = None

    def request(self) -> None:
        self._job.cancelling = True
        if self._wait:
            self._wait.cancel()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Wrap a wait in which nothing runs and nothing is owed. A cancel ends it with Interrupted."""
        if self._job.cancelling:
            raise Interrupted("cancelled")
        with trio.CancelScope() as self._wait:
            yield
        if self._wait.cancelled_caught:
            raise Interrupted("cancelled")
