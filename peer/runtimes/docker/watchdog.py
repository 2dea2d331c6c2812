"""Freezes a provider's containers when that provider has died, and ends them if no other comes.

It is run by path, as a process of its own that outlives the provider, and uses only the standard library.
Usage: watchdog.py LOCK ENGINE_SOCKET LABEL. A provider holds the lock for as long as it lives.
"""

import fcntl
import json
import os
import socket
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import quote

FREEZE_AFTER_S = 15  # a provider that is back by then finds its jobs undisturbed
KILL_AFTER_S = 1800  # the longest that any host holds a frozen job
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


def _restrain(engine: str, label: str, alone_s: float) -> bool:
    """Freeze or kill the containers, if it is time. Returns whether any may still be running."""
    with suppress(OSError, HTTPException):
        found = _call(engine, "GET", f"/containers/json?filters={quote(json.dumps({'label': [label]}))}")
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
        fcntl.flock(lock, fcntl.LOCK_EX)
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
