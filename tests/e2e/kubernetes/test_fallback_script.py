"""What --fallback runs on its machine, and how it finds SkyPilot. These need no cluster."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from support import eventually

from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.cloud import launching, task


@contextmanager
def machine(home, script, until_ms):
    """Yields the folder in which the agent runs its commands."""
    (work := home / "sky_workdir").mkdir(exist_ok=True)
    run = task.script(JobSpec(command=["sh", "-c", script]), "job", until_ms)
    env = {"HOME": str(home), "PATH": os.environ["PATH"]}
    with subprocess.Popen(["bash", "-c", run], cwd=work, env=env, start_new_session=True) as process:
        try:
            eventually((home / task.FOLDER / "pid").exists)
            yield home / task.FOLDER
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ending(folder):
    return eventually(lambda: (folder / "ended").exists() and (folder / "ended").read_text()).split()


def in_ms(seconds):
    return int((time.time() + seconds) * 1000)


def test_a_job_is_stopped_at_its_budget(tmp_path):
    with machine(tmp_path, "sleep 60", in_ms(2)) as folder:
        assert ending(folder) == ["143", "budget"]


def test_an_extended_job_runs_past_its_first_deadline(tmp_path):
    first_ms = in_ms(4)
    script = f"while [ $(date +%s) -lt {first_ms // 1000 + 3} ]; do sleep 0.2; done"
    with machine(tmp_path, script, first_ms) as folder:
        subprocess.run(["sh", "-c", task.extension(in_ms(3600))], cwd=folder, check=True)
        assert ending(folder) == ["0"]


def test_changes_are_listed_without_inputs_environments_and_caches(tmp_path):
    (tmp_path / "sky_workdir").mkdir()
    for name in ("same", "edited", "renamed"):
        (tmp_path / "sky_workdir" / name).touch()
    script = "echo x >edited; mv renamed 'new name'; mkdir -p a/.cache env/lib conda/conda-meta"
    script += "; touch a/model a/.cache/x env/pyvenv.cfg env/lib/x conda/x; ln -s a/model latest"
    with machine(tmp_path, script, in_ms(3600)) as folder:
        assert ending(folder) == ["0"]
        subprocess.run(["sh", "-c", task.list_changes()], cwd=folder, check=True)
    listed = (folder / task.CHANGED).read_text().split("\0")[:-1]
    assert sorted(listed) == ["./a/model", "./edited", "./latest", "./new name"]


@pytest.mark.parametrize(
    ("head", "python"),
    [
        ("#!/opt/pipx/venvs/skypilot/bin/python -E\n", "/opt/pipx/venvs/skypilot/bin/python"),
        ("#!/usr/bin/python3.11\n", "/usr/bin/python3.11"),
        ('#!/bin/sh\n\'\'\'exec\' "/a b/bin/python" "$0" "$@"\n', "/a b/bin/python"),
        ("#!/usr/bin/env bash\nset -e\n", "python"),  # a shim, beside one for Python
    ],
)
def test_skypilots_python_is_found_however_it_was_installed(tmp_path, head, python):
    (tmp_path / "sky").write_text(head)
    assert launching.python_of(str(tmp_path / "sky")) == str(tmp_path / python)
