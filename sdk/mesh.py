"""The entry point of the SDK."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self, Unpack
from urllib.parse import urlencode

from meshpeer.protocol.errors import MeshError
from meshpeer.sdk.client import AgentLost, Client, NotRunning
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Event, Job, JobFailed, Json, Output, Result, absolute, read_log
from meshpeer.sdk.options import Options, question, submission

CAPTURED_BYTES = 16 * 2**20  # a longer log is read from the agent if it is asked for


class Mesh:
    """Talks to this home's agent, and starts it if need be. Jobs go on after this object is closed."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = Home(home)
        self._client = Client(self.home.socket("agent"), self._start_agent)
        self._if_running = Client(self.home.socket("agent"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()
        self._if_running.close()

    def run(self, command: Sequence[str], **options: Unpack[Options]) -> Result:
        """Run a job to its end. Raises JobFailed where the mesh, not the job, is what failed."""
        output: list[Output | Event] = []
        size, status = 0, None
        with self.attach(command, **options) as (job, log):
            for item in log:
                if isinstance(item, Event):
                    status = item.fields.get("job")
                else:
                    size += len(item.data)
                if size <= CAPTURED_BYTES:
                    output.append(item)
        if status is None:
            raise AgentLost
        result = Result(job, status, output if size <= CAPTURED_BYTES else None)
        if not result.completed:
            raise JobFailed(result)
        return result

    @contextmanager
    def attach(
        self, command: Sequence[str], **options: Unpack[Options]
    ) -> Iterator[tuple[Job, Iterator[Output | Event]]]:
        """Submit a job and follow its log, in one request. A KeyboardInterrupt cancels the job."""
        body = submission(command, options)
        with (
            self._cancelling(body["id"]),
            self._client.open("POST", "/v1/jobs?follow=true", body) as response,
        ):
            yield self.job(body["id"]), read_log(response)

    def submit(self, command: Sequence[str], **options: Unpack[Options]) -> Job:
        """Returns once the job is stored and its folder has been read; with `prepay`, once it has started."""
        body = submission(command, options)
        with self._cancelling(body["id"]):
            return self.job(self._client.call("POST", "/v1/jobs", body)["id"])

    @contextmanager
    def _cancelling(self, job_id: str) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            with suppress(MeshError):
                Job(self._if_running, job_id).cancel()
            raise

    def job(self, job_id: str) -> Job:
        """By its id, or by the start of it."""
        return Job(self._client, job_id)

    def jobs(self, limit: int = 100) -> list[Json]:
        """Newest first: the last `limit`, and all that are unfinished."""
        return self._list("/v1/jobs", limit=limit)

    def offers(self, gpu: str = "any") -> list[Json]:
        return self._list("/v1/offers", gpu=gpu)

    def bids(self, gpu: str = "any") -> list[Json]:
        """Live bids, the would-be winner first. Nothing is reserved."""
        return self._list("/v1/bids", gpu=gpu)

    def wallet(self) -> Json:
        return dict(self._client.call("GET", "/v1/wallet"))

    def unlock(self, passphrase: str) -> None:
        """The agent holds the wallet's key until it stops."""
        self._client.call("POST", "/v1/wallet/unlock", {"passphrase": passphrase})

    def books(
        self, by: str | None = "job", since: object = None, until: object = None, *, reconcile: bool = False
    ) -> Json:
        """What was spent, by "job", "day" or "month". Dates are UTC, and `until` is included."""
        return dict(self._client.call("GET", f"/v1/books?{question(by, since, until, reconcile)}"))

    def channels(self) -> list[Json]:
        return self._list("/v1/channels")

    def close_channels(self, channel: str | None = None) -> list[Json]:
        """Settle one channel, or all of them. Each answer has `refunded`, `state` and `error`."""
        return list(self._client.call("POST", "/v1/channels/close", {"channel": channel}))

    def recover_channels(self, days: int = 90) -> list[Json]:
        """After a lost disk: find the wallet's deposits on the chain, and start to withdraw them."""
        return list(self._client.call("POST", "/v1/channels/recover", {"days": days}))

    def agent(self, *, start: bool = True) -> Json | None:
        """The agent's status; None if it is not running and `start` is false."""
        try:
            return dict((self._client if start else self._if_running).call("GET", "/v1/agent"))
        except NotRunning:
            return None

    def stop_agent(self) -> Json | None:
        """Returns its last status, once it has exited."""
        status: Json | None = None
        try:
            status = self._if_running.call("POST", "/v1/agent/stop")
        except NotRunning:
            if not (starting := self.home.holder("agent")):
                return None
            with suppress(ProcessLookupError):
                os.kill(starting, signal.SIGTERM)
        self.home.wait_for_exit("agent")
        return status

    def _list(self, path: str, **query: object) -> list[Json]:
        return list(self._client.call("GET", f"{path}?{urlencode(query, errors='replace')}"))

    def _start_agent(self) -> None:
        import subprocess

        if not self.home.network_file.exists():
            raise MeshError("You are on no network yet. Try `meshctl devnet up`, or `meshctl join NETWORK`.")
        env = dict(os.environ)
        if passphrase_file := env.get("MESHPEER_PASSPHRASE_FILE"):
            env["MESHPEER_PASSPHRASE_FILE"] = absolute(passphrase_file)
        started = subprocess.run(
            [sys.executable, "-m", "meshpeer.cli.agent", self.home.path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env=env,
            start_new_session=True,
        )
        said = started.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        if said != "ready":
            raise MeshError(f"The agent did not start. {said or f'See {self.home.path}/agent.log.'}")
