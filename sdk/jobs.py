"""A job, its log and its result."""

import json
import os
from collections.abc import Iterator
from functools import cached_property
from http.client import HTTPResponse
from typing import TYPE_CHECKING, Any, NamedTuple

from meshpeer.protocol.errors import InputError, MeshError, NotFound
from meshpeer.protocol.log_frames import EVENT, STDOUT, read_frames
from meshpeer.protocol.money import parse_usdc
from meshpeer.sdk.client import Client, reading

if TYPE_CHECKING:
    from decimal import Decimal

Json = dict[str, Any]


class Output(NamedTuple):
    stream: str  # "stdout" or "stderr"
    data: bytes


class Event(NamedTuple):
    """News from the agent, such as "queued", "awarded", "progress" or "ended"."""

    name: str
    message: str | None
    fields: Json


def read_log(response: HTTPResponse) -> Iterator[Output | Event]:
    with reading():
        for kind, data in read_frames(response.read):
            if kind == EVENT:
                fields = json.loads(data)
                yield Event(fields.pop("event"), fields.pop("message"), fields)
            else:
                yield Output("stdout" if kind == STDOUT else "stderr", data)


class Job:
    def __init__(self, client: Client, job_id: str) -> None:
        self.id = job_id.strip().lower()
        if not (self.id.isascii() and self.id.isalnum()):
            raise NotFound(f"{job_id!r:.40} is not a job's id. `meshctl ps` lists them.")
        self._client = client
        self._path = f"/v1/jobs/{self.id}"

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> Json:
        """What `meshctl status --json` prints."""
        status: Json = self._client.call("GET", self._path)
        return status

    def stream(self, *, follow: bool = True) -> Iterator[Output | Event]:
        """The log from its start, in constant memory. When following, the last item is the event "ended"."""
        with self._client.open("GET", f"{self._path}/log?follow={follow}") as response:
            yield from read_log(response)

    def logs(self) -> str:
        """Stdout and stderr so far, as text."""
        pieces = (item.data for item in self.stream(follow=False) if isinstance(item, Output))
        return b"".join(pieces).decode(errors="replace")

    def wait(self, timeout: float | None = None) -> "Result":
        """Raises TimeoutError after `timeout` seconds, and leaves the job running."""
        status = self._client.call("GET", f"{self._path}?wait_s={'inf' if timeout is None else timeout}")
        if status["ended_ms"] is None:
            raise TimeoutError(f"job {status['id']} is still {status['state']}")
        return Result(self, status)

    def cancel(self) -> "Result":
        """Returns once the job has ended."""
        return Result(self, self._client.call("POST", f"{self._path}/cancel"))

    def extend(
        self, budget: "str | Decimal | None" = None, *, new_host_limit: "str | Decimal | None" = None
    ) -> Json:
        """Raise a limit to a new total, in USDC. A job that was paused at it resumes."""
        given = {"budget": budget, "new_host_limit": new_host_limit}
        body = {name: units(name, value) for name, value in given.items() if value is not None}
        return dict(self._client.call("POST", f"{self._path}/extend", body))

    def fetch(self, out: str | os.PathLike[str] = ".", *, checkpoint: bool = False) -> Json:
        """Copy what the job wrote under $MESH_OUTPUT into `out`, or its last checkpoint."""
        fetched: Json = self._client.call(
            "POST", f"{self._path}/fetch", {"out": absolute(out), "checkpoint": checkpoint}
        )
        return fetched

    def receipts(self) -> Json:
        """The bundle that `meshctl verify` checks."""
        bundle: Json = self._client.call("GET", f"{self._path}/receipts")
        return bundle


class Result:
    """How a job ended. `cost` is in millionths of a USDC."""

    def __init__(self, job: Job, status: Json, output: list[Output | Event] | None = None) -> None:
        self.job = job
        self.status = status
        self.id: str = status["id"]
        self.state: str = status["state"]
        self.exit_code: int | None = status["exit_code"]
        self.reason: str | None = status["reason"]
        self.cost: int = status["cost"]
        self._output = output

    def __repr__(self) -> str:
        return f"Result(id={self.id!r}, state={self.state!r}, exit_code={self.exit_code}, cost={self.cost})"

    @property
    def completed(self) -> bool:
        """Whether the mesh did its part, whatever the job's own exit code."""
        return self.state == "succeeded" or bool(self.exit_code)

    def _read(self, stream: str) -> bytes:
        log = self.job.stream(follow=False) if self._output is None else self._output
        data = bytearray()
        for item in log:
            if isinstance(item, Output):
                data += item.data if item.stream == stream else b""
            elif item.name == "awarded":  # a failed attempt's output is no part of the result
                data.clear()
        return bytes(data)

    @cached_property
    def stdout_bytes(self) -> bytes:
        return self._read("stdout")

    @cached_property
    def stderr_bytes(self) -> bytes:
        return self._read("stderr")

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class JobFailed(MeshError):
    """The mesh could not run or finish the job."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"Job {result.id}: {result.reason}")
        self.result = result


def absolute(path: str | os.PathLike[str]) -> str:
    """The folder that the user named may itself be a link; none inside it is followed."""
    try:
        return os.path.realpath(os.path.expanduser(path))
    except FileNotFoundError:
        raise InputError("The current folder has been deleted. Change to another.") from None


def units(name: str, value: "str | Decimal | float") -> int:
    if isinstance(value, int | float):
        # Costs come back in millionths, and one passed in here would be a million times too much.
        raise InputError(f"Give {name} in USDC as text or a Decimal, as in {name}='{value}'.")
    return parse_usdc(value if isinstance(value, str) else format(value, "f"))
