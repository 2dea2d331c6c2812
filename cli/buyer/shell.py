"""meshctl exec."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

import click

from meshpeer.cli.buyer.follow import STDERR_FD, STDOUT_FD, write_all
from meshpeer.cli.buyer.jobs import job_argument
from meshpeer.cli.render import PIPE_CLOSED
from meshpeer.sdk import Mesh, MeshError

if TYPE_CHECKING:
    from meshpeer.sdk.sessions import Session

STDIN_FD = 0


def _size() -> tuple[int, int]:
    for fd in (STDOUT_FD, STDIN_FD, STDERR_FD):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return rows or 24, columns or 80
    return 24, 80


def _typed() -> Iterator[bytes]:
    with suppress(OSError):  # its terminal has gone
        while data := os.read(STDIN_FD, 2**20):
            yield data


@contextmanager
def _raw(session: "Session") -> Iterator[None]:
    """Every key goes to the job, Ctrl-C too."""
    import termios
    import tty

    def resize() -> None:
        with suppress(MeshError):
            session.resize(*_size())

    before = termios.tcgetattr(STDIN_FD)
    signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=resize, daemon=True).start())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tty.setraw(STDIN_FD, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(STDIN_FD, termios.TCSADRAIN, before)


@click.command("exec")
@click.option("--interactive", "-i", is_flag=True, help="Pass on standard input.")
@click.option("--tty", "-t", is_flag=True, help="Give it a terminal.")
@click.option("--node", type=click.IntRange(0), metavar="RANK", help="Of a job with --nodes. Default: 0.")
@job_argument
@click.argument("command", nargs=-1, required=True)
def exec_(job: str, command: tuple[str, ...], interactive: bool, tty: bool, node: int | None) -> int:
    """Run a command in a running job, with its files, variables and GPUs.

    Exits with the command's exit code, or 125 where it could not be run.

    \b
      meshctl exec -it 3f2a -- bash
      meshctl exec 3f2a -- cat train.log
    """
    with (
        Mesh() as mesh,
        mesh.job(job).session(command, terminal=_size() if tty else None, node=node) as session,
    ):
        with _raw(session) if tty and interactive and os.isatty(STDIN_FD) else nullcontext():
            if interactive or not tty:
                session.feed(_typed() if interactive else ())
            try:
                for stream, data in session:
                    write_all(STDOUT_FD if stream == "stdout" else STDERR_FD, data)
            except BrokenPipeError:
                return PIPE_CLOSED
        return session.exit_code or 0
