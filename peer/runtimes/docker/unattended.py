"""A provider's containers, while that provider is not running."""

import fcntl
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import docker
import trio

from meshpeer.peer.runtimes.docker.engine import Engine, engine_errors

OWNER = "meshpeer.provider"  # the label that names a container's provider
WATCHDOG = Path(__file__).with_name("watchdog.py")
TOUCH_EVERY_S = 5


async def _keep_touching(lock_path: Path) -> None:
    while True:
        await trio.sleep(TOUCH_EVERY_S)
        with suppress(OSError):
            os.utime(lock_path)


@asynccontextmanager
async def watched(engine: Engine, owner: str, lock_path: Path, nursery: trio.Nursery) -> AsyncIterator[None]:
    """Start the watchdog, which takes over the owner's containers when this block or this process ends."""
    with lock_path.open("w") as lock:
        await trio.to_thread.run_sync(fcntl.flock, lock, fcntl.LOCK_EX)
        print(os.getpid(), file=lock, flush=True)
        nursery.start_soon(_keep_touching, lock_path)
        command = [
            sys.executable,
            "-IS",
            str(WATCHDOG),
            str(lock_path),
            engine.socket_path,
            f"{OWNER}={owner}",
        ]
        quiet = subprocess.DEVNULL
        await trio.run_process(command, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
        yield


def count_containers(engine: Engine, owner: str, *, kill: bool) -> int:
    """Return how many are still running or frozen, after killing them if asked. Blocking.

    A killed one is not removed, so that the next provider can hand over its logs and its last save.
    """
    api, ours = engine.api, {"label": f"{OWNER}={owner}"}
    with engine_errors():
        for container in api.containers(filters=ours) if kill else ():
            for step in (api.unpause, api.kill, api.wait):
                with suppress(docker.errors.APIError):  # it was not paused, or has just ended
                    step(container["Id"])
        return len(api.containers(filters=ours))
