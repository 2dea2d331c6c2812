"""meshctl run."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from meshpeer.cli.follow import STDERR_FD, STDOUT_FD, show_log
from meshpeer.cli.render import INTERRUPTED, MESH_FAILED, PIPE_CLOSED, json_option, note, report, usdc
from meshpeer.protocol.money import parse_usdc
from meshpeer.protocol.text import format_duration, parse_duration_ms
from meshpeer.sdk import AgentLost, InputError, Job, Mesh, MeshError, Result


def checked_by(
    parse: Callable[[str], object],
) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """The SDK parses it again; checking here lets the error name the option."""

    def check(context: click.Context, option: click.Parameter, value: str | None) -> object:
        try:
            if value is not None:
                parse(value)
        except InputError as error:
            raise click.BadParameter(str(error)) from None
        return value

    return check


def _variables(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(
                f"write {pair}=VALUE, or pass it from your environment with --secret {pair}."
            )
    return dict(pair.split("=", 1) for pair in pairs)


def exit_code(result: Result) -> int:
    return (result.exit_code or 0) if result.completed else MESH_FAILED


def summary(result: Result) -> str:
    billed = format_duration(sum(attempt["billed_ms"] for attempt in result.status["attempts"]))
    bill = f" ({billed}, {usdc(result.cost)})" if result.status["attempts"] else ""
    reason = f": {result.reason}" if result.state == "failed" else ""
    return f"job {result.id} {result.state}{bill}{reason}"


class Interruption:
    """The first Ctrl-C cancels the job while its last output is shown. The second leaves at once."""

    def __init__(self, job: Job) -> None:
        self.signal: int | None = None
        self._job = job
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        if self.signal:
            raise SystemExit(INTERRUPTED)
        self.signal = number
        threading.Thread(target=self._cancel, daemon=True).start()

    def _cancel(self) -> None:
        with suppress(MeshError):
            self._job.cancel()


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpu", metavar="SPEC", help="h100, h100-sxm:8, 80GB, a100-80gb:2. Default: one of any kind.")
@click.option("--image", metavar="REF", help="Container image.")
@click.option("--registry-login", metavar="NAME", help="A variable that holds USER:PASSWORD for the image.")
@click.option("--dir", metavar="DIR", help="Upload as the working directory, less what is ignored.")
@click.option("--out", metavar="DIR", help="Receives what the job writes under $MESH_OUTPUT.")
@click.option("--env", metavar="K=V", multiple=True, callback=_variables, help="Set a variable.")
@click.option("--secret", "secrets", metavar="NAME", multiple=True, help="Pass one from your environment.")
@click.option("--max-price", metavar="USDC", callback=checked_by(parse_usdc), help="Most for a GPU-hour.")
@click.option("--budget", metavar="USDC", callback=checked_by(parse_usdc), help="Most for all attempts.")
@click.option("--timeout", metavar="8h", callback=checked_by(parse_duration_ms), help="Longest running time.")
@click.option(
    "--retries", type=click.IntRange(0, 100), metavar="N", help="After a host's failure. Default: 3."
)
@click.option(
    "--prepay",
    metavar="8h",
    callback=checked_by(parse_duration_ms),
    help="Pay ahead, so that the agent may go offline.",
)
@click.option(
    "--new-host-limit",
    metavar="USDC",
    callback=checked_by(parse_usdc),
    help="Most at an untried host. Default: 100.",
)
@click.option(
    "--stall-timeout",
    metavar="10m",
    callback=checked_by(parse_duration_ms),
    help="Move on after this long with no output or checkpoint.",
)
@click.option("--resume", metavar="JOB", help="Start from that job's checkpoint.")
@click.option("--detach", is_flag=True, help="Print the job's id and return.")
@click.option("--quiet", "-q", is_flag=True, help="Show only the job's output, and failures.")
@json_option
@click.argument("command", nargs=-1, required=True)
def run(command: tuple[str, ...], detach: bool, quiet: bool, as_json: bool, **options: Any) -> int:
    """Auction a job, run it, and pay for it.

    Exits with the job's exit code, or 125 where the mesh could not run or finish it.

    \b
      meshctl run --gpu h100 --dir . --out results --budget 5 -- python train.py
    """
    with Mesh() as mesh:
        if detach:
            job = mesh.submit(command, **options)
            told = ("left_out", "warning", "prepaid")
            show_log((item for item in job.stream(follow=False) if item[0] in told), news=not quiet)
            status = job.status()
            report(as_json, status, lambda status: str(status["id"]))
            if (
                status["state"] == "failed"
                and not any(attempt["cost"] for attempt in status["attempts"])
                and status["exit_code"] is None
            ):
                raise MeshError(status["reason"])
            return 0
        with mesh.attach(command, **options) as (job, log):
            interruption = Interruption(job)
            try:
                ended = show_log(log, news=not quiet, stdout_fd=STDERR_FD if as_json else STDOUT_FD)
            except BrokenPipeError:  # as a local command would, end when the reader has gone
                job.cancel()
                return PIPE_CLOSED
            except OSError as error:
                job.cancel()
                raise MeshError(
                    f"Cannot write the job's output ({error.strerror}), so job {job.id} was cancelled."
                ) from None
        if ended is None:
            raise AgentLost
    result = Result(job, ended)
    if not (quiet and result.completed):
        note(summary(result))
    if as_json:
        report(True, ended, str)
    return 128 + interruption.signal if interruption.signal and not result.completed else exit_code(result)
