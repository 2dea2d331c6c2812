"""What a job wrote comes back, wherever it wrote it and however it ended: as a process, and in Docker."""

import os
import signal
import tarfile

import pytest
from hosts import TwoHosts
from site_with_docker import IMAGE
from support import Buyer, alive, eventually

# Its shell dies at SIGTERM, while the trainer behind it takes a second to save.
WRAPPED = """
    sh -c 'trap "sleep 1; echo late >$MESH_CHECKPOINT/step; exit 143" TERM; echo up; sleep 99 & wait'
    echo done"""
PARTS = """
    step=$(cat $MESH_CHECKPOINT/step 2>/dev/null || echo 0); echo from $step
    for n in $(seq $((step + 1)) 8); do
        echo $n >{0}/part$n; echo $n >>{0}/all; echo $n >$MESH_CHECKPOINT/step; sleep 0.7
    done"""


@pytest.fixture(scope="module", params=["process", "docker"])
def net(request, tmp_path_factory):
    site = request.getfixturevalue("site") if request.param == "docker" else None
    with TwoHosts(tmp_path_factory.mktemp("kept"), site, IMAGE) as two:
        yield two


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with TwoHosts(tmp_path_factory.mktemp("plain")) as two:
        yield two


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def checkpoint_of(net, job, folder):
    net.buyer.ctl("fetch", job, "--checkpoint", "--out", folder)
    return files_in(folder)


@pytest.mark.parametrize(("folder", "how"), [("$MESH_OUTPUT", "drain"), (".", "kill")])
def test_a_job_that_moved_has_the_outputs_of_one_that_did_not(net, tmp_path, folder, how):
    job = net.detach("--out", tmp_path, script=PARTS.format(folder))
    eventually(lambda: net.buyer.json("status", job)["checkpoint_bytes"])
    with net.drained(job) if how == "drain" else net.killed(job):
        assert len(net.buyer.json("wait", job)["attempts"]) == 2
    assert net.buyer.ctl("logs", job).stdout.split()[-1] != b"0"
    expected = {f"part{n}": f"{n}\n" for n in range(1, 9)}
    assert files_in(tmp_path) == expected | {"all": "".join(expected.values())}


def test_a_trainer_behind_a_shell_gets_the_grace_and_its_save_counts(net, tmp_path):
    net.buyer.first_line(job := net.detach(script=WRAPPED))
    net.buyer.ctl("cancel", job)
    assert checkpoint_of(net, job, tmp_path) == {"step": "late\n"}


def test_a_save_just_before_a_crash_is_kept_with_its_link(net, tmp_path):
    save = (
        "cd $MESH_CHECKPOINT; mkdir step1; echo w >step1/model; ln -s $MESH_CHECKPOINT/step1 latest; exit 3"
    )
    job = net.run(script=save, code=3)["id"]
    assert net.ctl("run", "--resume", job, script="cat $MESH_CHECKPOINT/latest/model").stdout == b"w\n"


def test_an_open_log_holds_no_save_up_and_a_half_written_one_stays_behind(net, tmp_path):
    script = """mkdir -p saves; cd saves; exec 3>train.log; (while echo tick >&3; do sleep 0.1; done) &
        mkdir checkpoint-5; echo m >checkpoint-5/config.json; echo s >checkpoint-5/trainer_state.json; sleep 1
        mkdir checkpoint-10; echo m >checkpoint-10/config.json; echo half; sleep 99"""
    net.buyer.first_line(job := net.detach("--checkpoint", "saves", script=script))
    eventually(lambda: net.buyer.json("status", job)["checkpoint_bytes"])
    assert " ago (" in net.buyer.ctl("status", job).stdout.decode()
    net.buyer.ctl("cancel", job)
    assert set(checkpoint_of(net, job, tmp_path)) == {
        "train.log",
        "checkpoint-5/config.json",
        "checkpoint-5/trainer_state.json",
    }
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-5", "train.log"]


def test_with_no_other_outputs_they_are_what_the_job_changed(net, tmp_path):
    for name in ("edited", "untouched"):
        (tmp_path / name).write_text("a")
    script = """mkdir outputs env .cache; echo w >outputs/model; printf b >edited; chmod 600 outputs/model
        touch env/pyvenv.cfg .cache/big; ln -s $PWD/outputs/model best"""
    net.run("--dir", tmp_path, "--out", out := tmp_path / "res", script=script)
    assert files_in(out) == {"outputs/model": "w\n", "best": "w\n", "edited": "b"}
    assert (out / "outputs/model").stat().st_mode & 0o777 == 0o600


def test_other_files_stay_on_the_host_until_they_are_fetched(net, tmp_path):
    script = "echo 1 >$MESH_OUTPUT/a; mkdir d; echo 2 >d/b.pt; echo 3 >d/c; echo 4 >$MESH_CHECKPOINT/e"
    said = net.ctl(
        "run", "--outputs", "**/*.pt", "--outputs", "typo", "--out", tmp_path / "out", script=script
    ).stderr
    job = net.buyer.json("ps")[0]["id"]
    assert files_in(tmp_path / "out") == {"a": "1\n", "d/b.pt": "2\n"}
    assert all(
        part in said for part in (f"fetch {job} --workdir", f"fetch {job} --checkpoint", "typo (no file")
    )
    net.restart(net.host_of(job))
    net.buyer.ctl("fetch", job, "--workdir", "--out", tmp_path / "rest")
    assert files_in(tmp_path / "rest") == {"d/c": "3\n"}
    assert checkpoint_of(net, job, tmp_path / "saved") == {"e": "4\n"}


@pytest.mark.parametrize("code", [0, 1])
def test_a_model_that_is_only_in_the_checkpoint_is_delivered(plain, tmp_path, code):
    plain.run("--out", tmp_path, script=f"echo w >$MESH_CHECKPOINT/model; exit {code}", code=code)
    assert files_in(tmp_path) == {"model": "w\n"}


def test_a_running_jobs_working_directory_can_be_fetched_and_a_cancel_delivers_it(plain, tmp_path):
    (notebook := tmp_path / "a.ipynb").write_text("old")
    options = "--dir", tmp_path, "--out", tmp_path, "--port", "8888"
    plain.buyer.first_line(job := plain.detach(*options, script="printf new >a.ipynb; echo up; sleep 99"))
    for number, more in enumerate(([], ["--workdir"])):
        plain.buyer.ctl(
            "fetch", job, *more, "--out", so_far := tmp_path.with_name(f"{tmp_path.name}-{number}")
        )
        assert files_in(so_far) == {"a.ipynb": "new"}
    plain.buyer.ctl("cancel", job)
    assert notebook.read_text() == "new"


def test_a_failed_jobs_file_goes_beside_a_good_one(plain, tmp_path):
    (tmp_path / "model").write_text("good")
    job = plain.run("--out", tmp_path, script=": >$MESH_OUTPUT/model; exit 1", code=1)["id"]
    assert "was not replaced" in plain.buyer.ctl("fetch", job, "--out", tmp_path).stderr
    assert files_in(tmp_path) == {"model": "good", f"job-{job}/model": ""}


@pytest.mark.parametrize("folder", ["$MESH_OUTPUT", "."])
def test_a_folder_that_is_too_deep_arrives_in_an_archive_beside_the_other_outputs(plain, tmp_path, folder):
    script = f"cd {folder}; echo w >model.pt; mkdir -p {'d/' * 65}; echo deep >{'d/' * 65}f"
    assert "64 folders deep" in plain.ctl("run", "--out", tmp_path, script=script).stderr
    assert (tmp_path / "model.pt").read_text() == "w\n"
    with tarfile.open(tmp_path / "other-outputs.tar") as archive:
        assert archive.extractfile("d/" * 65 + "f").read() == b"deep\n"


def test_a_checkpoint_that_fails_the_job_at_once_gives_way_to_the_one_before(plain):
    script = """cd $MESH_CHECKPOINT; [ -e step ] && { cat step; grep -q good step; exit; }
        for word in first good bad; do echo $word >step; sleep 2; done; echo saved; sleep 99"""
    plain.buyer.first_line(job := plain.detach("--retries", "1", script=script))
    with plain.killed(job):
        assert len(plain.buyer.json("wait", job)["attempts"]) == 3
    assert plain.buyer.ctl("logs", job).stdout.split() == [b"saved", b"bad", b"good"]


def test_a_job_that_fails_from_both_checkpoints_is_at_fault_and_keeps_the_later(plain, tmp_path):
    saves = "for word in one two six; do echo $word >$MESH_CHECKPOINT/step; sleep 2; done; exit 1"
    first = plain.run(script=saves, code=1)["id"]
    job = plain.run("--resume", first, script="exit 4", code=4)
    assert (len(job["attempts"]), checkpoint_of(plain, job["id"], tmp_path)) == (2, {"step": "six\n"})


def test_a_job_waits_for_a_secret_that_a_restart_lost_and_only_a_stored_one_is_on_disk(plain):
    buyer, script = plain.buyer, '[ "$TOKEN" = second-value ] && exit; echo up; sleep 99'
    buyer.first_line(job := plain.detach("--secret", "TOKEN", script=script, env={"TOKEN": "first-value"}))
    os.kill(agent := buyer.json("agent", "status")["pid"], signal.SIGKILL)
    eventually(lambda: not alive(agent))
    with plain.drained(job):
        eventually(lambda: "meshctl secret set TOKEN" in (buyer.json("status", job)["reason"] or ""))
        buyer.ctl("secret", "set", "TOKEN", input=b"second-value\n")
        buyer.ctl("wait", job)
    held = {
        path: path.read_bytes()
        for path in buyer.home.rglob("*")
        if path.is_file() and "devnet/" not in str(path)
    }
    assert not [path for path, data in held.items() if b"first-value" in data]
    assert (buyer.home / "secrets.json").stat().st_mode & 0o777 == 0o600
    buyer.ctl("agent", "stop")
    assert plain.ctl("run", "--secret", "TOKEN", script="echo $TOKEN").stdout == b"second-value\n"
    assert buyer.json("secret", "list") == [buyer.json("secret", "rm", "TOKEN")] == [{"name": "TOKEN"}]
    assert "is not stored" in plain.ctl("run", "--secret", "TOKEN", script="true", code=2).stderr


def test_a_team_member_never_gets_the_owners_secret(plain, tmp_path):
    plain.buyer.ctl("secret", "set", "OURS", env={"OURS": "owner's"})
    token = {"MESHPEER_AGENT": plain.buyer.json("token", "create", "ana", "--limit", "1")["token"]}
    ana, show = Buyer(tmp_path), ("run", "--secret", "OURS", "sh", "-c", "echo $OURS")
    assert "is not stored" in ana.ctl(*show, env=token, code=2).stderr
    ana.ctl("secret", "set", "OURS", input=b"ana's", env=token)
    assert ana.ctl(*show, env=token).stdout == b"ana's\n"
    ana.ctl("run", "--out", tmp_path / "out", "sh", "-c", "echo w >model", env=token)
    assert files_in(tmp_path / "out") == {"model": "w\n"}


def test_sweeps_spare_each_other_the_users_table_and_notice_a_changed_log(plain, tmp_path):
    buyer, out = plain.buyer, tmp_path / "out"
    out.mkdir()
    (code := tmp_path / "code").mkdir()
    (out / "results.csv").write_text("mine")
    (grid := tmp_path / "grid.csv").write_text("n\n1\n")
    sweep = "sweep", grid, "--dir", code, "--out", out, "--", "sh", "-c", "cat data.log >seen{n}"
    for data, own_log in (("old", ""), ("old", "meshctl: job"), ("new", "")):
        (code / "data.log").write_text(data)
        (code / "sweep.log").write_text(own_log)
        ended = buyer.json(*sweep)
        assert ((out / "0001-n=1/seen1").read_text(), ended["trials"][0]["reused"]) == (data, bool(own_log))
        assert ((out / "results.csv").read_text(), (out / f"results-{ended['id']}.csv").exists()) == (
            "mine",
            True,
        )
    running = buyer.json("sweep", grid, "--detach", "--out", out, "--", "sleep", "9{n}")["id"]
    assert f"{running} is still writing" in buyer.ctl(*sweep, code=125).stderr
    buyer.ctl("cancel", running)


def test_a_job_that_moved_also_keeps_its_other_files(plain, tmp_path):
    job = plain.detach("--out", tmp_path / "out", script="echo log >$MESH_OUTPUT/log" + PARTS.format("."))
    eventually(lambda: plain.buyer.json("status", job)["checkpoint_bytes"])
    with plain.drained(job):
        assert len(plain.buyer.json("wait", job)["attempts"]) == 2
    plain.buyer.ctl("fetch", job, "--workdir", "--out", tmp_path / "rest")
    assert set(files_in(tmp_path / "rest")) == {"all", *(f"part{n}" for n in range(1, 9))}


def test_what_a_job_put_in_a_cache_folder_is_kept_though_it_is_no_output(plain, tmp_path):
    job = plain.run("--out", tmp_path / "out", script="mkdir -p d/.cache; echo 1 >d/.cache/a; echo 2 >d/b")[
        "id"
    ]
    plain.buyer.ctl("fetch", job, "--workdir", "--out", tmp_path / "rest")
    assert (files_in(tmp_path / "out"), files_in(tmp_path / "rest")) == (
        {"d/b": "2\n"},
        {"d/.cache/a": "1\n"},
    )


def test_a_resumed_job_gets_the_users_edits_and_the_first_jobs_other_changes(plain, tmp_path):
    for name in ("config", "rows"):
        (tmp_path / name).write_text("old\n")
    script = "echo job | tee -a config >>rows; echo 1 >$MESH_CHECKPOINT/step; exit 1"
    first = plain.run("--dir", tmp_path, script=script, code=1)["id"]
    (tmp_path / "config").write_text("new\n")
    resumed = plain.ctl("run", "--resume", first, "--dir", tmp_path, script="cat config rows")
    assert resumed.stdout == b"new\nold\njob\n"


@pytest.mark.parametrize("output", ["metrics.json", "plot"])
def test_no_file_of_a_trial_is_lost(net, tmp_path, output):
    (grid := tmp_path / "grid.csv").write_text("a\n1\n2\n")
    script = f"echo {{a}} >model; echo '{{\"loss\": 1}}' >$MESH_OUTPUT/{output}"
    said = net.ctl("sweep", grid, "--out", tmp_path / "out", script=script).stderr
    if output == "plot":
        job = net.buyer.json("ps")[0]["id"]
        assert f"fetch {job} --workdir" in said
        net.buyer.ctl("fetch", job, "--workdir", "--out", tmp_path / "rest")
        assert files_in(tmp_path / "rest") == {"trial-1/model": "1\n", "trial-2/model": "2\n"}
    else:
        assert files_in(tmp_path / "out/0002-a=2") == {"model": "2\n", output: '{"loss": 1}\n'}
