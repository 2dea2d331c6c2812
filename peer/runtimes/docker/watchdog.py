"""Freezes a provider's containers when that provider has died, and ends them if no other comes.

It is run by path, as a process of its own that outlives the provider, and uses only the standard library.
Usage: watchdog.py LOCK ENGINE_SOCKET LABEL. A provider holds the lock for as long as it lives.
It writes its process id in that file, and touches the file every few seconds to show that it has not hung.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

FREEZE_AFTER_S = 15  # a provider that is back by then finds its jobs undisturbed
KILL_AFTER_S = 1800  # the longest that any host holds a frozen job
HUNG_AFTER_S = 120  # by then its buyers have long given up their leases
LOOK_EVERY_S = 1
CALL_S = 30


def _call(engine: str, method: str, path: str) -> Any:
    with closing(HTTPConnection("docker")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(CALL_S)
        connection.sock.connect(engine)
        connection.request(method, path)
        response = connection.getresponse()
        return json.loads(response.read()) if response.status == 200 else None


def _containers(engine: str, label: str) -> Any:
    return _call(engine, "GET", f"/containers/json?filters={quote(json.dumps({'label': [label]}))}")


def _kill_if_hung(lock_path: Path, engine: str, label: str, has_died: threading.Event) -> None:
    """Kill a provider that hangs while a container runs. It is then like any other that has died."""
    last_touched = None
    silent_s = 0  # a count of our own looks, so that a suspended machine is not taken for a hang
    while not has_died.wait(LOOK_EVERY_S):
        with suppress(OSError, HTTPException, ValueError):
            touched = lock_path.stat().st_mtime_ns
            silent_s = silent_s + LOOK_EVERY_S if touched == last_touched else 0
            last_touched = touched
            if silent_s >= HUNG_AFTER_S and _containers(engine, label) and not has_died.is_set():
                os.kill(int(lock_path.read_text()), signal.SIGKILL)


def _restrain(engine: str, label: str, alone_s: float) -> bool:
    """Freeze or kill the containers, if it is time. Returns whether any may still be running."""
    with suppress(OSError, HTTPException):
        found = _containers(engine, label)
        for container in found or ():
            if alone_s >= KILL_AFTER_S:
                _call(engine, "POST", f"/containers/{container['Id']}/unpause")
                _call(engine, "POST", f"/containers/{container['Id']}/kill")
            elif alone_s >= FREEZE_AFTER_S and container["State"] == "running":
                _call(engine, "POST", f"/containers/{container['Id']}/pause")
        return found is None or bool(found)
    return alone_s < KILL_AFTER_S


def main(lock_path: str, engine: str, label: str) -> None:
    with open(lock_path) as lock:
        has_died = threading.Event()
        threading.Thread(target=_kill_if_hung, args=(Path(lock_path), engine, label, has_died)).start()
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        finally:
            has_died.set()
        since = time.monotonic()
        # We act only while we hold the lock, so a new provider's thaw always comes after our freeze.
        while os.path.exists(lock_path) and _restrain(engine, label, time.monotonic() - since):
            fcntl.flock(lock, fcntl.LOCK_UN)
            time.sleep(LOOK_EVERY_S)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # a new provider has come, with a watchdog of its own
                return


if __name__ == "__main__" and os.fork() == 0:  # the parent exits, so the provider has no child to wait for
    main(*sys.argv[1:])
