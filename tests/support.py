"""Driving the installed commands as a user would."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


def eventually(condition, within_s=20):
    deadline = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Buyer:
    def __init__(self, home, inside=()):
        self.home, self.inside = Path(home), inside

    def spawn(self, *words, program="meshctl", env=None, **options):
        env = os.environ | {"MESHPEER_HOME": str(self.home)} | (env or {})
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([*self.inside, BIN / program, *map(str, words)], env=env, **options)

    def ctl(self, *words, code=0, **options):
        with self.spawn(*words, **options) as process:
            out, err = process.communicate(timeout=100)
        assert process.returncode == code, err.decode()
        assert b"Traceback" not in err
        return subprocess.CompletedProcess(words, code, out, err.decode())

    def json(self, *words, **options):
        at = 1 if words[0] == "run" else len(words)
        return json.loads(self.ctl(*words[:at], "--json", *words[at:], **options).stdout)

    def detach(self, *words):
        return self.json("run", "--detach", *words)["id"]

    def first_line(self, job):
        return eventually(lambda: self.ctl("logs", job).stdout).decode().splitlines()[0]

    @contextmanager
    def devnet(self, *options):
        self.net = self.json("devnet", "up", *options)
        self.hosts = [Host(peer["home"], self.inside) for peer in self.net["peers"]]
        try:
            yield self.net
        finally:
            self.ctl("devnet", "down")


class Host(Buyer):
    def spawn(self, *words, **options):
        return super().spawn(*words, program="meshpeer", **options)
