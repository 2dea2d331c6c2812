"""A job, its log and its result."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from http.client import HTTPResponse
from typing import TYPE_CHECKING, Any, Self

from meshpeer.protocol.errors import InputError, MeshError, NotFound
from meshpeer.protocol.money import parse_usdc
from meshpeer.sdk.client import Client
from meshpeer.sdk.logs import Event, Output, read_log

if TYPE_CHECKING:
    from decimal import Decimal

    from meshpeer.sdk.sessions import Completed, Session

Json = dict[str, Any]


class Job:
    """A job, a service or a sweep, by its id."""

    def __init__(self, client: Client, job_id: str) -> None:
        self.id = job_id.strip().lower()
        if not (self.id.isascii() and self.id.replace("-", "", 1).isalnum()):
            raise NotFound(f"{job_id!r:.40} is not a job's id. `meshctl ps` lists them.")
        self._client = client
        self._path = f"/v1/jobs/{self.id}"

    def _status(self, method: str, path: str = "", body: object = None) -> Json:
        status: Json = self._client.call(method, self._path + path, body)
        return self._client.remote.localize(status) if self._client.remote else status

    def read(self, response: HTTPResponse) -> Iterator[Output | Event]:
        """A log as it is from here: with a remote agent, its URL and its outputs are this machine's."""
        remote = self._client.remote
        for item in read_log(self._client, response):
            if remote and isinstance(item, Event):
                if item.name == "ended":
                    yield from (
                        Event("warning", note, {}) for note in remote.deliver_outputs(item.fields["job"])
                    )
                elif item.name == "ready" and (url := self.status()["url"]):
                    item = Event("ready", str(item.message).replace(item.fields["url"], url), {"url": url})
                elif item.name == "outputs" and remote.expects(self.id):
                    continue
            yield item

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> Json:
        """What `meshctl status --json` prints."""
        return self._status("GET")

    @property
    def url(self) -> str | None:
        """Of a service that has not ended. Requests to it wait until it is ready."""
        url: str | None = self.status()["url"]
        return url

    def ready(self, timeout: float | None = None) -> str:
        """Wait until the service takes requests, and return its URL. Raises JobFailed if it ends first."""
        status = self._status("GET", f"?ready=true&wait_s={'inf' if timeout is None else timeout}")
        if status["kind"] != "service":
            raise InputError(f"Job {status['id']} has no port, so it is not a service.")
        if status["ended_ms"]:
            raise failure(Result(self, status))
        if not status["ready"]:
            raise TimeoutError(f"service {status['id']} is not ready")
        return str(status["url"])

    def exec(
        self, command: Sequence[str], *, input: bytes | str = b"", node: int | None = None
    ) -> "Completed":
        """Run another command in the job, to its end. It waits for a job that is queued."""
        with self.session(command, node=node) as session:
            return session.communicate(input.encode() if isinstance(input, str) else input)

    def session(
        self, command: Sequence[str], *, terminal: tuple[int, int] | None = None, node: int | None = None
    ) -> "Session":
        """As `exec`, to talk to while it runs. `terminal` gives it one, of that many rows and columns."""
        from meshpeer.sdk.sessions import Session

        return Session(self._client, self._path, arguments(command), terminal, node)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Cancels the job, so that a service is not left to spend its budget."""
        self.cancel()

    def stream(self, *, follow: bool = True) -> Iterator[Output | Event]:
        """The log from its start, in constant memory. When following, the last item is the event "ended"."""
        with self._client.open("GET", f"{self._path}/log?follow={follow}") as response:
            yield from self.read(response)

    def logs(self) -> str:
        """Stdout and stderr so far, as text."""
        pieces = (item.data for item in self.stream(follow=False) if isinstance(item, Output))
        return b"".join(pieces).decode(errors="replace")

    def wait(self, timeout: float | None = None) -> "Result":
        """Raises TimeoutError after `timeout` seconds, and leaves the job running."""
        status = self._status("GET", f"?wait_s={'inf' if timeout is None else timeout}")
        if status["ended_ms"] is None:
            raise TimeoutError(f"job {status['id']} is still {status['state']}")
        return self._result(status)

    def _result(self, status: Json) -> "Result":
        if self._client.remote:
            self._client.remote.deliver_outputs(status)
        return Result(self, status)

    def cancel(self) -> "Result":
        """Returns once the job has ended."""
        return self._result(self._status("POST", "/cancel"))

    def extend(
        self, budget: "str | Decimal | None" = None, *, new_host_limit: "str | Decimal | None" = None
    ) -> Json:
        """Raise a limit to a new total, in USDC. A job that was paused at it resumes."""
        given = {"budget": budget, "new_host_limit": new_host_limit}
        body = {name: units(name, value) for name, value in given.items() if value is not None}
        return self._status("POST", "/extend", body)

    def fetch(
        self, out: str | os.PathLike[str] = ".", *, checkpoint: bool = False, workdir: bool = False
    ) -> Json:
        """Copy the job's outputs into `out`; or its checkpoint; or the other files that it left."""
        if checkpoint and workdir:
            raise InputError("Fetch --checkpoint and --workdir one at a time.")
        if remote := self._client.remote:
            what = "checkpoint" if checkpoint else "workdir" if workdir else ""
            return dict(remote.run_transfer("download", self.id, absolute(out), what))
        body = {"out": absolute(out), "checkpoint": checkpoint, "workdir": workdir}
        return dict(self._client.call("POST", f"{self._path}/fetch", body))

    def receipts(self) -> Json:
        """The bundle that `meshctl verify` checks."""
        return dict(self._client.call("GET", f"{self._path}/receipts"))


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
        super().__init__(f"Job {result.id}: {result.reason or 'It has ended.'}")
        self.result = result


class NoHost(JobFailed):
    """No host matches what the job needs, or too few do."""


class HostsFailed(JobFailed):
    """Hosts failed it until it had no retries left."""


class BudgetSpent(JobFailed):
    """It ran out of money."""


class JobTimedOut(JobFailed):
    """It ran past its `timeout`."""


class JobCancelled(JobFailed):
    """Someone cancelled it."""


def failure(result: Result) -> JobFailed:
    kinds = {"no_host": NoHost, "hosts": HostsFailed, "budget": BudgetSpent, "timeout": JobTimedOut}
    kind = JobCancelled if result.state == "cancelled" else kinds.get(result.status["cause"], JobFailed)
    return kind(result)


def arguments(command: Sequence[object]) -> list[object]:
    if isinstance(command, str):
        raise InputError(f"A command is a list of arguments. For a shell, use ['sh', '-c', {command!r:.60}].")
    if callable(command):
        raise InputError(
            "A command is a list of arguments, not a function. Put that in a script, and run it."
        )
    return [os.fspath(part) if isinstance(part, os.PathLike) else part for part in command]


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
