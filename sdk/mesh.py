"""The entry point of the SDK."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Self, Unpack
from urllib.parse import quote, urlencode

from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.sdk.client import AgentLost, Client, NotRunning
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Job, Json, Result, absolute, failure, units
from meshpeer.sdk.logs import Event, Output
from meshpeer.sdk.options import Options, SweepOptions, question, submission, sweep_submission
from meshpeer.sdk.sweeps import Sweep, Trials

if TYPE_CHECKING:
    from decimal import Decimal

    from meshpeer.sdk.grids import Grid

Command = Sequence[str] | None  # none: the job file's
Attached = AbstractContextManager[tuple[Job, Iterator[Output | Event]]]

CAPTURED_BYTES = 16 * 2**20  # a longer log is read from the agent if it is asked for


class Mesh:
    """Talks to this home's agent, and starts it if need be. Jobs go on after this object is closed."""

    def __init__(
        self, home: str | os.PathLike[str] | None = None, *, token: str | None = None, local: bool = False
    ) -> None:
        """With a token (or $MESHPEER_AGENT's, or a saved one), the agent is another's, unless `local`."""
        self.home = Home(home)
        self._client = Client(self.home.socket("agent"), self._start_agent)
        self._if_running = Client(self.home.socket("agent"))
        token = token or os.environ.get("MESHPEER_AGENT")
        if not local and (token or self.home.remote_file.exists()):
            from meshpeer.sdk.remote import RemoteClient

            self._client = self._if_running = RemoteClient(
                self.home, token or self.home.remote_file.read_text()
            )

    @property
    def remote(self) -> str | None:
        """The agent's address, if it is on another machine."""
        return self._client.remote.address if self._client.remote else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()
        self._if_running.close()

    def run(self, command: Command = None, **options: Unpack[Options]) -> Result:
        """Run a job to its end. Raises JobFailed where the mesh, not the job, is what failed."""
        return self._run(submission(command, options))

    def _run(self, body: Json) -> Result:
        output: list[Output | Event] = []
        size, status = 0, None
        with self._attach("jobs", body) as (job, log):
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
            raise failure(result)
        return result

    def attach(self, command: Command = None, **options: Unpack[Options]) -> Attached:
        """Submit a job and follow its log, in one request. A KeyboardInterrupt cancels the job."""
        return self._attach("jobs", submission(command, options))

    @contextmanager
    def _attach(self, kind: str, body: Json) -> Iterator[tuple[Job, Iterator[Output | Event]]]:
        with self._submitting(body), self._client.open("POST", f"/v1/{kind}?follow=true", body) as response:
            job = self._adopt(body, response.getheader("job", ""))
            yield job, job.read(response)

    def submit(self, command: Command = None, **options: Unpack[Options]) -> Job:
        """Returns once the job is stored and its folder has been read; with `prepay`, once it has started."""
        return self._submit("jobs", submission(command, options))

    def _submit(self, kind: str, body: Json) -> Job:
        with self._submitting(body):
            return self._adopt(body, self._client.call("POST", f"/v1/{kind}", body)["id"])

    def serve(self, command: Command = None, **options: Unpack[Options]) -> Job:
        """Submit a job with a `port`, and wait until it is ready. In a `with`, it is cancelled at the end."""
        return self._serve(submission(command, options))

    def _serve(self, body: Json) -> Job:
        if "port" not in body:
            raise InputError("A service needs its port, as in port=8000.")
        job = self._submit("jobs", body)
        with self._cancelling(body):
            job.ready()
        return job

    def quote(
        self, command: Command = None, grid: "Grid | None" = None, **options: Unpack[SweepOptions]
    ) -> Json:
        """What `--dry-run --json` prints: the bids, the likely cost and why other hosts lost."""
        body = submission(command, options) if grid is None else sweep_submission(command, grid, options)
        if self._client.remote:
            self._client.remote.upload_folder(body, quote=True)
        return dict(self._client.call("POST", f"/v1/quotes/{'job' if grid is None else 'sweep'}", body))

    def map(self, command: Command, grid: "Grid", **options: Unpack[SweepOptions]) -> Trials:
        """Run the command for each record of the grid, with its values in place of each `{name}`.

        A grid is a list of dicts, a dict of lists to cross, or a file. A trial's failure is no error.
        """
        return self._map(sweep_submission(command, grid, options))

    def _map(self, body: Json) -> Trials:
        sweep = self.sweep(self._submit("sweeps", body).id)
        with self._cancelling(body):
            sweep.wait()
        if not (trials := sweep.trials()).completed:
            raise failure(trials)
        return trials

    def submit_sweep(self, command: Command, grid: "Grid", **options: Unpack[SweepOptions]) -> Sweep:
        """As `map`, without the wait."""
        return self.sweep(self._submit("sweeps", sweep_submission(command, grid, options)).id)

    def attach_sweep(self, command: Command, grid: "Grid", **options: Unpack[SweepOptions]) -> Attached:
        """As `attach`. Its log has a "trials" event for each change."""
        return self._attach("sweeps", sweep_submission(command, grid, options))

    @contextmanager
    def _submitting(self, body: Json) -> Iterator[None]:
        if self._client.remote:
            self._client.remote.upload_folder(body)
        with self._cancelling(body):
            yield

    def _adopt(self, body: Json, job_id: str) -> Job:
        """A sweep that is running already keeps its own id."""
        body["id"] = job_id
        return self.job(job_id)

    @contextmanager
    def _cancelling(self, body: Json) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._cancel(body)
            raise

    def _cancel(self, body: Json) -> bool:
        with suppress(MeshError):
            return bool(Job(self._if_running, body["id"]).cancel().id)
        return False

    def job(self, job_id: str) -> Job:
        """By its id, or by the start of it."""
        return Job(self._client, job_id)

    def sweep(self, job_id: str) -> Sweep:
        return Sweep(self._client, job_id)

    def jobs(self, limit: int = 100) -> list[Json]:
        """Newest first: the last `limit`, and all that are unfinished."""
        jobs, remote = self._list("/v1/jobs", limit=limit), self._client.remote
        return list(map(remote.localize, jobs)) if remote else jobs

    def offers(self, gpu: str = "any") -> list[Json]:
        return self._list("/v1/offers", gpu=gpu)

    def outside(self, gpu: str = "any") -> Json:
        """Other markets' `prices`, and how each of the `sources` in meshctl.toml has fared."""
        return dict(self._client.call("GET", f"/v1/outside?{urlencode({'gpu': gpu}, errors='replace')}"))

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

    def me(self) -> Json:
        """Who the agent takes us for: with a named token its `credit`, and otherwise the `operator_key`."""
        return dict(self._client.call("GET", "/v1/me"))

    def dashboard(self, port: int | None = None) -> str:
        """Its URL, which holds a token."""
        if remote := self._client.remote:
            self.me()  # which fails now if the token will not do
            return remote.dashboard_url()
        return str(self._client.call("POST", "/v1/dashboard", {"port": port})["url"])

    def hosts(self) -> list[Json]:
        """Those that list your operator key, each with its `report` or a `problem`."""
        return self._list("/v1/hosts")

    def change_host(
        self, host: str, *, draining: bool | None = None, price: "str | Decimal | None" = None
    ) -> Json:
        """`price` is in USDC, or "configured" to go back to the host's own."""
        given = None if price is None else price if price == "configured" else units("price", price)
        return dict(
            self._client.call("PATCH", f"/v1/hosts/{quote(host, '')}", {"draining": draining, "price": given})
        )

    def secrets(self) -> list[Json]:
        """The `name` of each secret that you have stored."""
        return self._list("/v1/secrets")

    def set_secret(self, name: str, value: str) -> Json:
        """Store it on the agent's machine, for your jobs that name it in `secrets`."""
        return dict(self._client.call("PUT", f"/v1/secrets/{quote(name, '')}", {"value": value}))

    def remove_secret(self, name: str) -> Json:
        return dict(self._client.call("DELETE", f"/v1/secrets/{quote(name, '')}"))

    def tokens(self) -> list[Json]:
        return self._list("/v1/tokens")

    def create_token(self, name: str, limit: "str | Decimal" = "0", *, metrics: bool = False) -> Json:
        """Its `token` is shown this once. With `metrics`, it can read those alone."""
        body = {"name": name, "limit": units("limit", limit), "kind": "metrics" if metrics else "member"}
        return dict(self._client.call("POST", "/v1/tokens", body))

    def limit_token(self, name: str, limit: "str | Decimal") -> Json:
        return dict(
            self._client.call("PATCH", f"/v1/tokens/{quote(name, '')}", {"limit": units("limit", limit)})
        )

    def revoke_token(self, name: str) -> Json:
        return dict(self._client.call("DELETE", f"/v1/tokens/{quote(name, '')}"))

    def share(self, listen: str | None = None, port: int | None = None, address: str | None = None) -> str:
        """Let another machine drive this agent. Returns its token, and ends any earlier one."""
        given = {"listen": listen, "port": port, "address": address}
        return str(
            self._client.call("POST", "/v1/agent/share", {k: v for k, v in given.items() if v})["token"]
        )

    def unshare(self) -> None:
        self._client.call("DELETE", "/v1/agent/share")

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
        ours, theirs = os.pipe()
        with open(ours, "rb") as heard:
            try:
                with open(theirs, "wb") as told:
                    subprocess.run(
                        [sys.executable, "-m", "meshpeer.cli.agent", self.home.path],
                        stdin=subprocess.DEVNULL,
                        stdout=told,
                        stderr=told,
                        cwd="/",
                        env=env,
                        start_new_session=True,
                    )
                said = heard.read().decode(errors="replace").strip().rpartition("\n")[2]
            except KeyboardInterrupt:
                heard.read()  # until it is up, `stop_agent` could miss it
                raise
        if said != "ready":
            raise MeshError(f"The agent did not start. {said or f'See {self.home.path}/agent.log.'}")
