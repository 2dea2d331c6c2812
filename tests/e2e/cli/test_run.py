"""meshctl run and its companions, on a real devnet."""

import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import alive, eventually

TREE = "sleep 100 & a=$!; setsid sleep 100 & echo $$ $a $!; wait"


def test_output_passes_byte_for_byte_with_the_exit_code(shared):
    script = "import os; os.write(1, bytes(range(256))); os.write(2, b'\\xff\\r'); exit(7)"
    ran = subprocess.run(
        [sys.executable, "-m", "meshpeer.cli.meshctl", "run", "-q", "--", "python", "-c", script],
        env=os.environ | {"MESHPEER_HOME": str(shared.home)},
        capture_output=True,
    )
    assert (ran.returncode, ran.stdout, ran.stderr) == (7, bytes(range(256)), b"\xff\r")


def test_the_cheapest_matching_host_wins_and_is_labelled_simulated(shared):
    offers = shared.json("offers")
    assert [(o["gpu_count"], o["price"], o["simulated"]) for o in offers] == [
        (2, 2_000_000, True),
        (2, 2_250_000, True),
        (1, 2_500_000, True),
    ]
    assert shared.json("offers", "--gpu", "80gb:2") == offers[:2]
    ran = shared.ctl(
        "run", "--gpu", "H100-SXM:2", "--env", "A=b=c", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES $A"
    )
    assert ran.stdout == b"0,1 b=c\n"
    assert "2 x NVIDIA H100 80GB HBM3 (simulated)" in ran.stderr
    job = shared.json("ps")[0]
    assert (job["state"], job["attempts"][0]["provider"]) == ("succeeded", offers[0]["provider"])
    assert shared.json("status", job["id"][:7]) == job
    for words in (["offers"], ["ps"], ["status", job["id"]], ["receipts", job["id"]], ["devnet", "status"]):
        assert b"(simulated)" in shared.ctl(*words).stdout


def test_logs_are_live_and_whole_for_a_slow_reader_and_afterwards(shared, tmp_path):
    script = f"echo first; until [ -e {tmp_path}/go ]; do sleep 0.05; done; seq 3000000"
    expected = b"first\n" + subprocess.check_output(["seq", "3000000"])
    with shared.spawn("run", "--", "sh", "-c", script, bufsize=0) as process:
        assert process.stdout.read(6) == b"first\n"
        (tmp_path / "go").touch()
        job = shared.json("ps")[0]["id"]
        shared.ctl("wait", job)  # it ends although nobody reads its output
        assert b"first\n" + process.stdout.read() == expected
    assert process.returncode == 0
    assert shared.ctl("logs", job).stdout == shared.ctl("logs", "-f", job).stdout == expected


def test_files_go_up_and_come_back_and_only_changes_travel(shared, tmp_path):
    (project := tmp_path / "my project").mkdir()
    (project / "big").write_bytes(big := os.urandom(20_000_000))
    (project / ".env").write_text("KEY=1")
    (project / "go.sh").write_text(
        "#!/bin/sh\nls -A; mkdir $MESH_OUTPUT/d; cp big $MESH_OUTPUT/d; : >$MESH_OUTPUT/e"
    )
    (project / "go.sh").chmod(0o755)
    first = shared.ctl("run", "--dir", ".", "--out", "../out", "./go.sh", cwd=project)
    assert first.stdout == b"big\ngo.sh\n"
    assert all(
        said in first.stderr for said in ("uploaded 20.0 MB", "downloaded 20.0 MB", "not uploaded: .env")
    )
    assert ((tmp_path / "out/d/big").read_bytes(), (tmp_path / "out/e").read_bytes()) == (big, b"")
    (project / "note").write_text("12345")
    assert "uploaded 5 B" in shared.ctl("run", "--dir", project, "./go.sh").stderr
    fetched = shared.json("fetch", shared.json("ps")[0]["id"], "--out", tmp_path / "later")
    assert (fetched["files"], (tmp_path / "later/d/big").read_bytes()) == (2, big)


def test_a_large_transfer_shows_a_bar_and_takes_no_more_memory(shared, tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(400_000_000)
    nodes = [
        psutil.Process(pid) for pid in (shared.json("agent", "start")["pid"], shared.net["peers"][0]["pid"])
    ]
    before, peak = [node.memory_info().rss for node in nodes], [0, 0]
    terminal, theirs = pty.openpty()
    shown = b""
    with shared.spawn(
        "run", "--dir", tmp_path, "wc", "-c", "sparse", stderr=theirs, env={"TERM": "xterm"}
    ) as run:
        os.set_blocking(terminal, False)
        while run.poll() is None:
            peak = [max(most, node.memory_info().rss) for most, node in zip(peak, nodes, strict=True)]
            time.sleep(0.02)
            try:
                shown += os.read(terminal, 65536)
            except BlockingIOError:
                continue
        assert run.stdout.read() == b"400000000 sparse\n"
    assert b"/400.0 MB" in shown
    assert all(most - start < 100_000_000 for most, start in zip(peak, before, strict=True))


def test_a_job_cannot_make_its_outputs_reach_outside(shared, tmp_path):
    script = "ln -s /etc/passwd $MESH_OUTPUT/a; ln -s / $MESH_OUTPUT/b; echo ok >$MESH_OUTPUT/c"
    ran = shared.ctl("run", "--out", tmp_path / "out", "sh", "-c", script)
    assert os.listdir(tmp_path / "out") == ["c"]
    assert "not downloaded: a" in ran.stderr
    swap = "rmdir $MESH_OUTPUT; ln -s /etc $MESH_OUTPUT"
    assert (
        "could not be collected"
        in shared.ctl("run", "--out", tmp_path / "o", "sh", "-c", swap, code=125).stderr
    )


@pytest.mark.parametrize(
    ("how", "code", "state"),
    [("cancel", 125, "cancelled"), ("ctrl-c", 130, "cancelled"), ("timeout", 125, "failed")],
)
def test_ending_a_job_ends_its_whole_process_tree(shared, how, code, state):
    with shared.spawn("run", "--timeout", "1s" if how == "timeout" else "1h", "sh", "-c", TREE) as process:
        pids = [int(pid) for pid in process.stdout.readline().split()]
        assert len(pids) == 3
        if how == "cancel":
            assert shared.json("cancel", shared.json("ps")[0]["id"])["state"] == "cancelled"
        elif how == "ctrl-c":
            process.send_signal(signal.SIGINT)
        process.communicate()
    assert (process.returncode, shared.json("ps")[0]["state"]) == (code, state)
    assert not any(map(alive, pids))


def test_a_job_that_ignores_sigterm_is_killed_and_the_grace_is_not_billed(shared):
    job = shared.json("run", "--timeout", "300ms", "sh", "-c", "trap '' TERM; sleep 100", code=125)
    assert (job["attempts"][0]["billed_ms"], job["cost"]) == (300, 166)


def test_a_closed_pipe_ends_the_job_and_a_closed_terminal_does_not(shared):
    with shared.spawn("run", "sh", "-c", "while echo y; do sleep 0.01; done") as process:
        process.stdout.readline()
        process.stdout.close()
    assert (process.returncode, shared.json("ps")[0]["state"]) == (141, "cancelled")
    with shared.spawn("run", "sh", "-c", "echo up; sleep 0.5") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
    assert shared.json("wait", shared.json("ps")[0]["id"])["state"] == "succeeded"


def test_budget_and_price_are_hard_limits(shared):
    script = "echo kept > file; for n in 1 2 3 4 5 6 7 8 9; do sleep 0.1; done; cat file"
    with shared.spawn("run", "--quiet", "--budget", "$0.0002", "sh", "-c", script) as running:
        warned, paused = (running.stderr.readline().decode() for _ in range(2))
        job = shared.json("ps")[0]
        assert ("the budget of 0.0002 USDC" in warned, job["state"], job["cost"]) == (True, "paused", 200)
        assert f"meshctl extend {job['id']} --budget 0.0004" in paused
        assert (
            "To add 0.0001, give 0.0003"
            in shared.ctl("extend", job["id"], "--budget", "0.0001", code=2).stderr
        )
        assert shared.json("extend", job["id"], "--budget", "1")["state"] == "running"
        assert (running.communicate()[0], running.returncode) == (b"kept\n", 0)
    assert "has ended" in shared.ctl("extend", job["id"], "--budget", "2", code=1).stderr
    said = shared.ctl("run", "--gpu", "h100", "--max-price", "1.99", "true", code=125).stderr
    assert "3 hosts turned down, 2 for a price above your maximum of 1.99, 1 for another GPU model" in said


def test_a_second_buyer_queues_for_the_only_a100(shared):
    holder = shared.detach("--gpu", "a100", "sh", "-c", "echo up; sleep 100")
    shared.first_line(holder)
    with shared.other.spawn("run", "--gpu", "a100", "echo", "my turn") as process:
        assert b"queued, waiting for a free GPU" in process.stderr.readline()
        assert shared.other.json("ps")[0]["state"] == "queued"
        shared.ctl("cancel", holder)
        assert process.stdout.read() == b"my turn\n"


def test_concurrent_buyers_never_get_the_same_gpu(shared, tmp_path):
    # The folder is a lock on one GPU of one host, so a double booking fails the job.
    script = f'lock={tmp_path}/$(echo "${{HOME%/leases/*}}" | cksum | tr -d " ")-$CUDA_VISIBLE_DEVICES; '
    script += "mkdir $lock && sleep 0.4 && rmdir $lock"
    runs = [buyer.spawn("run", "sh", "-c", script) for buyer in (shared, shared.other) for _ in range(8)]
    assert [run.communicate() and run.returncode for run in runs] == [0] * 16


def test_a_secret_reaches_the_job_and_no_disk(shared):
    secret = os.urandom(8).hex()
    ran = shared.ctl("run", "--secret", "TOKEN", "sh", "-c", "echo $TOKEN | rev", env={"TOKEN": secret})
    assert ran.stdout.decode().strip() == secret[::-1]
    small = (path for path in shared.home.rglob("*") if path.is_file() and path.stat().st_size < 10**7)
    assert [path for path in small if secret.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("words", "code", "advice"),
    [
        (["run", "--gpus", "h100", "true"], 2, "--gpu"),
        (["run", "--gpu", "h1000", "true"], 2, "Did you mean h100?"),
        (["offers", "--gpu", "8xh100"], 2, "Did you mean h100:8?"),
        (["run", "--budget", "2,50", "true"], 2, "Did you mean 2.50?"),
        (["run", "--timeout", "30", "true"], 2, "30m"),
        (["run", "--env", "A", "true"], 2, "A=VALUE"),
        (["run", "--env", "CUDA_VISIBLE_DEVICES=0", "true"], 2, "set by the host"),
        (["run", "--secret", "UNSET_NAME", "true"], 2, "Export it"),
        (["run", "--dir", "/no/such", "true"], 2, "not a folder"),
        (["run", "--out", "/dev/null/x", "true"], 125, "Not a directory"),
        (["run"], 2, "COMMAND"),
        (["stauts"], 2, "status"),
        (["status", "nope/../x"], 1, "meshctl ps"),
        (["verify", "/no/such"], 2, "No such file"),
        (["channels", "close"], 2, "--all"),
        (["channels", "close", "0xnope"], 1, "meshctl channels"),
        (["devnet", "up"], 1, "already up"),
    ],
)
def test_a_mistake_gets_a_line_or_two_with_the_fix(shared, words, code, advice):
    ran = shared.ctl(*words, code=code)
    assert advice in ran.stderr
    assert (ran.stdout, ran.stderr.count("\n") <= 2) == (b"", True)


def test_a_missing_command_is_the_jobs_own_failure(shared):
    assert "cannot run 'pyhton': no such command" in shared.ctl("run", "pyhton", code=127).stderr
    assert eventually(lambda: len(shared.json("ps")[0]["attempts"]) == 1)
