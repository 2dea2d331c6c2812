"""One contract for the fake runtime and the process runtime; then what only real processes do."""

import os
import sys

import psutil
import pytest
import trio
from support import alive

from meshpeer.peer.runtimes.process import ProcessRuntime
from meshpeer.peer.world import Task
from meshpeer.simulations.fakes.files import SimFiles
from meshpeer.simulations.fakes.runtime import SimRuntime

# Prints the pids of a child, and of an orphan with its own session and no environment. Both ignore SIGTERM.
ESCAPING = "(trap '' TERM; exec sleep 100) & echo $!; (trap '' TERM; setsid env -i /bin/sleep 100 & echo $!)"


@pytest.fixture
async def process():
    runtime = ProcessRuntime()
    yield runtime
    await runtime.aclose()


@pytest.fixture(params=["fake", "process"])
async def runtime(request, process):
    return process if request.param == "process" else SimRuntime(SimFiles())


class Watched:
    async def start(self, nursery, runtime, folder, *command, env=None):
        self.job = await runtime.start(Task(command, env or {}, ["2", "5"], folder, folder / "out"))
        self.streams, self.code, self.ended = {1: b"", 2: b""}, None, trio.Event()
        self.scope = trio.CancelScope()
        nursery.start_soon(self._wait)
        return self

    def _emit(self, stream, data):
        self.streams[stream] += data

    async def _wait(self):
        with self.scope:
            self.code = await self.job.wait(self._emit)
        self.ended.set()

    async def lines(self, count):
        with trio.fail_after(10):
            while self.streams[1].count(b"\n") < count:
                await trio.sleep(0.01)
        return self.streams[1].decode().split()

    async def result(self):
        with trio.fail_after(10):
            await self.ended.wait()
        return self.code, self.streams[1], self.streams[2]


async def test_streams_variables_and_exit_code(runtime, nursery, tmp_path):
    script = "echo $CUDA_VISIBLE_DEVICES $WHO; echo oops >&2; exit 3"
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", script, env={"WHO": "me"})
    assert await job.result() == (3, b"2,5 me\n", b"oops\n")


async def test_no_such_command(runtime, nursery, tmp_path):
    code, _, said = await (await Watched().start(nursery, runtime, tmp_path, "pyhton")).result()
    assert (code, b"no such command" in said) == (127, True)


@pytest.mark.parametrize(("signal", "code"), [("stop", 143), ("kill", 137)])
async def test_even_a_frozen_job_can_be_ended(runtime, nursery, tmp_path, signal, code):
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", "echo up; sleep 100")
    await job.lines(1)
    job.job.signal("freeze")
    job.job.signal(signal)
    assert (await job.result())[:2] == (code, b"up\n")


async def test_a_frozen_job_does_nothing_until_thawed(runtime, nursery, tmp_path):
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", "echo a; sleep 1; echo b")
    await job.lines(1)
    job.job.signal("freeze")
    await trio.sleep(1.3)
    assert job.streams[1] == b"a\n"
    job.job.signal("thaw")
    assert await job.result() == (0, b"a\nb\n", b"")


async def test_a_job_gets_none_of_the_daemons_environment(process, nursery, tmp_path, monkeypatch):
    monkeypatch.setenv("DAEMON_SECRET", "x")
    job = await Watched().start(nursery, process, tmp_path, "env", env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    env = dict(line.split("=", 1) for line in (await job.result())[1].decode().splitlines())
    assert sorted(env) == ["CUDA_VISIBLE_DEVICES", "HOME", "LANG", "MESH_OUTPUT", "PATH", "PYTHONUNBUFFERED"]
    assert (env["CUDA_VISIBLE_DEVICES"], env["HOME"] == os.environ["HOME"]) == ("2,5", False)


async def test_a_job_inherits_no_descriptors_or_ignored_signals(process, nursery, tmp_path):
    job = await Watched().start(
        nursery, process, tmp_path, "sh", "-c", "ls /proc/$$/fd; grep SigIgn /proc/$$/status"
    )
    assert (await job.result())[1].split() == [b"0", b"1", b"2", b"SigIgn:", b"0" * 16]


@pytest.mark.parametrize("how", ["exit", "kill", "abandon"])
async def test_the_whole_tree_ends_with_the_job(process, nursery, tmp_path, how):
    script = ESCAPING + ("" if how == "exit" else "; sleep 100")
    job = await Watched().start(nursery, process, tmp_path, "sh", "-c", script)
    pids = [int(pid) for pid in await job.lines(2)]
    if how != "exit":
        job.job.signal("freeze")
        with trio.fail_after(10):
            while any(psutil.Process(pid).status() != psutil.STATUS_STOPPED for pid in pids):
                await trio.sleep(0.01)
        job.job.signal("kill") if how == "kill" else job.scope.cancel()
    await job.result()
    assert not any(map(alive, pids))


async def test_children_get_their_grace_after_the_shell_has_gone(process, nursery, tmp_path):
    saver = (
        "import signal, time; "
        "signal.signal(15, lambda *_: (time.sleep(0.3), print('saved'), exit())); print('up'); time.sleep(99)"
    )
    job = await Watched().start(
        nursery, process, tmp_path, "sh", "-c", '"$0" -c "$1"; true', sys.executable, saver
    )
    await job.lines(1)
    job.job.signal("stop")
    assert (await job.result())[1] == b"up\nsaved\n"


async def test_a_long_command_line_arrives_whole(process, nursery, tmp_path):
    job = await Watched().start(nursery, process, tmp_path, "echo", *["x" * 99_999] * 9)
    assert len((await job.result())[1]) == 900_000
