"""The process that runs `launcher.py` for one machine.

It outlives the agent. So the job gets its secrets, and the machine learns to remove itself, even if the agent
stops while the machine is starting. The next agent finds the process by its arguments, and reads its log.
"""

import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import trio

from meshpeer.peer.processes import is_running

LAUNCHER = Path(__file__).with_name("launcher.py")
POLL_S = 0.1


def python_of(sky: str) -> str:
    """Find the Python that has SkyPilot: the one that starts the `sky` script, or else the one beside it."""
    script = Path(sky).resolve()
    with suppress(OSError), script.open(errors="replace") as file:
        head = file.readline(4096) + file.readline(4096)  # pip names a long path on the second line
        if found := re.search(r"""(?m)^(?:#!|'''exec' ["']?)(/[^"'\n]*/python[\d.]*)""", head):
            return found[1]
    return str(script.with_name("python"))


async def start(python: str, task: Path, name: str, log: Path, env: Mapping[str, str]) -> None:
    in_background = ["sh", "-c", '"$@" &', "sh", python, str(LAUNCHER), str(task), name]
    with log.open("wb") as file:
        await trio.run_process(
            in_background, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, start_new_session=True
        )


def find(name: str) -> list[psutil.Process]:
    """Find this user's processes that are launching the named machine."""
    found = []
    user = psutil.Process().uids().real
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real != user:
                continue
            argv = process.cmdline()
            if len(argv) > 3 and argv[-1] == name and Path(argv[-3]).name == LAUNCHER.name:
                found.append(process)
    return found


async def stop(name: str) -> None:
    """Kill the named machine's launchers, and return once none of them can create the machine any more."""
    launchers = await trio.to_thread.run_sync(find, name)
    for launcher in launchers:
        with suppress(psutil.Error):
            for process in (launcher, *launcher.children(recursive=True)):
                with suppress(psutil.Error):
                    process.kill()
    while any(map(is_running, launchers)):
        await trio.sleep(POLL_S)
