"""One contract for all runtimes; then what only plain processes do."""

import os
import sys

import psutil
import pytest
import trio
from support import alive
from watched import Watched

from meshpeer.peer.runtimes.process.runtime import ProcessRuntime
from meshpeer.protocol.errors import Refused
from meshpeer.protocol.messages import Terminal
from meshpeer.simulations.devnet import free_ports, listening
from meshpeer.simulations.fakes.files import SimFiles
from meshpeer.simulations.fakes.runtime import SimRuntime

# Prints the pids of a child, and of an orphan with its own session and no environment. Both ignore SIGTERM.
ESCAPING = "(trap '' TERM; exec sleep 100) & echo $!; (trap '' TERM; setsid env -i /bin/sleep 100 & echo $!)"


@pytest.fixture
async def process():
    runtime = ProcessRuntime()
    yield runtime
    await runtime.aclose()


REAL = ["process", "docker", pytest.param("kubernetes", marks=pytest.mark.kubernetes)]


@pytest.fixture(params=["fake", *REAL])
def site_if_needed(request):
    needed = {"docker": "site", "kubernetes": "cluster"}.get(request.param)
    return request.param, needed and request.getfixturevalue(needed)


@pytest.fixture
async def runtime(site_if_needed, process, tmp_path):
    kind, site = site_if_needed
    if site:
        async with site.runtime(tmp_path) as opened:
            yield opened
    else:
        yield process if kind == "process" else SimRuntime(SimFiles())


def visible(runtime):
    return b"0,1" if runtime.kind.needs_image else b"2,5"  # a container has no others


async def test_streams_variables_and_exit_code(runtime, nursery, tmp_path):
    script = "echo $CUDA_VISIBLE_DEVICES $WHO; echo oops >&2; exit 3"
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", script, env={"WHO": "me"})
    assert await job.result() == (3, visible(runtime) + b" me\n", b"oops\n")


async def test_no_such_command(runtime, nursery, tmp_path):
    code, _, said = await (await Watched().start(nursery, runtime, tmp_path, "pyhton")).result()
    assert (code, b"no such" in said.lower()) == (127, True)


@pytest.mark.parametrize(("signal", "code"), [("stop", 143), ("kill", 137)])
async def test_even_a_frozen_job_can_be_ended(runtime, nursery, tmp_path, signal, code):
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", "echo up; sleep 100")
    await job.lines(1)
    job.job.signal("freeze")
    job.job.signal(signal)
    assert (await job.result())[:2] == (code, b"up\n")


async def test_a_frozen_job_does_nothing_until_thawed(runtime, nursery, tmp_path):
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", "echo a; sleep 1.5; echo b")
    await job.lines(1)
    job.job.signal("freeze")
    await trio.sleep(1.8)
    assert job.streams[1] == b"a\n"
    job.job.signal("thaw")
    assert await job.result() == (0, b"a\nb\n", b"")


real_only = pytest.mark.parametrize("site_if_needed", REAL, indirect=True)


async def converse(exec_session, *inputs):
    said = {1: b"", 2: b""}

    async def say(stream, data):
        said[stream] += data

    for data in inputs:
        await exec_session.write(data)
    with trio.fail_after(30):
        return await exec_session.wait(say), said[1], said[2]


@real_only
async def test_a_guest_shares_the_jobs_files_and_variables_and_ends_with_it(runtime, nursery, tmp_path):
    script = "echo made >file; echo up; sleep 100"
    job = await Watched().start(nursery, runtime, tmp_path, "sh", "-c", script, env={"WHO": "me"})
    await job.lines(1)
    exec_session = await job.job.exec(
        ["sh", "-c", "cat file -; echo $WHO $CUDA_VISIBLE_DEVICES >&2; exit 3"], None
    )
    assert await converse(exec_session, b"\0\xff", b"") == (3, b"made\n\0\xff", b"me %s\n" % visible(runtime))
    exec_session = await job.job.exec(
        ["sh", "-c", "stty size; echo $TERM; tty -s"], Terminal(rows=31, columns=99)
    )
    assert await converse(exec_session) == (0, b"31 99\r\nxterm\r\n", b"")
    exec_session = await job.job.exec(["sh", "-c", "while sleep 0.05; do echo beat; done"], None)
    beats, codes = [], []

    async def heard(stream, data):
        beats.append(trio.current_time())

    async def wait():
        codes.append(await exec_session.wait(heard))

    async def until(condition):
        with trio.fail_after(30):
            while not condition():
                await trio.sleep(0.05)

    nursery.start_soon(wait)
    await until(lambda: beats)
    job.job.signal("freeze")
    await until(lambda: trio.current_time() - beats[-1] > 1)
    assert not codes
    job.job.signal("kill")
    await job.result()
    await until(lambda: codes)
    assert codes == [137]


@real_only
async def test_a_port_is_the_jobs_own_and_two_can_have_the_same(runtime, nursery, tmp_path):
    (port,), jobs = free_ports(1), {}
    for name in "ab":
        (tmp_path / name).mkdir()
        script = f"echo {name} >index.html; busybox httpd -p {port}; echo up; sleep 100"
        jobs[name] = await Watched().start(
            nursery, runtime, tmp_path / name, "sh", "-c", script, needs_own_network=True
        )
    for name, job in jobs.items():
        await job.lines(1)
        async with await job.job.connect(port) as stream:
            await stream.send_all(b"GET / HTTP/1.0\r\n\r\n")
            assert b"".join([data async for data in stream]).endswith(f"\r\n{name}\n".encode())
        with pytest.raises(Refused, match="nothing listens"):
            await job.job.connect(port + 1)
        assert not listening(port)
        job.job.signal("kill")
        await job.result()


async def test_a_job_gets_none_of_the_daemons_environment(process, nursery, tmp_path, monkeypatch):
    monkeypatch.setenv("DAEMON_SECRET", "x")
    job = await Watched().start(nursery, process, tmp_path, "env", env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    env = dict(line.split("=", 1) for line in (await job.result())[1].decode().splitlines())
    assert (
        " ".join(sorted(env))
        == "CUDA_VISIBLE_DEVICES HOME LANG MESH_CHECKPOINT MESH_OUTPUT PATH PYTHONUNBUFFERED"
    )
    assert (env["CUDA_VISIBLE_DEVICES"], env["HOME"] == os.environ["HOME"]) == ("2,5", False)


async def test_a_job_inherits_no_descriptors_or_ignored_signals(process, nursery, tmp_path):
    job = await Watched().start(
        nursery, process, tmp_path, "sh", "-c", "ls /proc/$$/fd; grep SigIgn /proc/$$/status"
    )
    *descriptors, _, ignored = (await job.result())[1].split()
    assert (descriptors, int(ignored, 16) % 2**31) == ([b"0", b"1", b"2"], 0)  # higher signals are libc's own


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
