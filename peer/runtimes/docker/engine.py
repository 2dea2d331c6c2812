"""Calls to the Docker engine, off the event loop and with errors in plain words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import docker
import trio

from meshpeer.protocol.errors import MeshError

T = TypeVar("T")

CALL_S = 120
THREADS = 4096  # each running container keeps one thread waiting


class EngineError(MeshError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def is_inside(pid: int, container: str) -> bool:
    """Whether a process on this machine belongs to the container.

    An engine in a virtual machine or another namespace reports pids that mean something else here.
    """
    with suppress(OSError):
        return container in Path(f"/proc/{pid}/cgroup").read_text()
    return False


@contextmanager
def engine_errors() -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise EngineError(f"Docker: {error.explanation}", error.status_code) from None
    except (docker.errors.DockerException, OSError) as error:
        raise EngineError(f"Docker does not answer ({type(error).__name__})") from None


class Engine:
    def __init__(self, url: str | None) -> None:
        self.leftovers: set[str] = set()  # containers that it could not remove, as it was down
        self._threads = trio.CapacityLimiter(THREADS)
        try:
            options = {"base_url": url} if url else docker.utils.kwargs_from_env()
            self.api: Any = docker.APIClient(**options, timeout=CALL_S, max_pool_size=64)
        except docker.errors.DockerException as error:
            denied = "Permission denied" in str(error)
            advice = "Add this user to the docker group" if denied else "Install and start it"
            raise EngineError(
                f'The Docker engine does not answer. {advice}, or set `runtime = "process"`.'
            ) from None
        if not self.api.base_url.startswith("http+docker://localhost"):
            raise EngineError(
                "The Docker engine must be on this machine, since jobs' folders are mounted from it."
            )
        self.socket_path: str = self.api.get_adapter(self.api.base_url).socket_path

    async def answers(self, within_s: float) -> bool:
        """Ping on a new connection. An engine that is shutting down takes none, and still serves old ones."""
        with trio.move_on_after(within_s), suppress(OSError, trio.BrokenResourceError):
            async with await trio.open_unix_socket(self.socket_path) as stream:
                await stream.send_all(b"GET /_ping HTTP/1.0\r\n\r\n")
                return b" 200 " in (await stream.receive_some())[:16]
        return False

    def info(self) -> Any:
        """Read the engine's settings. It blocks, so call it only at start-up."""
        with engine_errors():
            return self.api.info()

    async def call(self, work: Callable[[], T]) -> T:
        with engine_errors():
            return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)

    async def remove_container(self, name: str) -> bool:
        """Returns whether it is gone. If not, it stays in `leftovers` for another try."""
        self.leftovers.add(name)
        try:
            await self.call(lambda: self.api.remove_container(name, v=True, force=True))
        except EngineError as error:
            if error.status != 404:
                return False
        self.leftovers.discard(name)
        return True
