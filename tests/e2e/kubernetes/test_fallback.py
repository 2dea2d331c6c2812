"""--fallback, with the real SkyPilot aimed at the test cluster."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from functools import partial

import images
import psutil
import pytest
import support
from support import Buyer, missing

from meshpeer.simulations.devnet import listening

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(600)]

BUILT, IMAGE = images.ROOT / "build/skypilot", "local.test/skypilot:1"
CATALOGUES = {  # which SkyPilot would download
    "common/accelerators.csv": "AcceleratorName,Clouds\nH100,[]\nT4,[]\n",
    "common/metadata.csv": "GPU,MemoryGB,Manufacturer\nH100,80,NVIDIA\n",
    "kubernetes/images.csv": f"Tag,Region,ImageId\nskypilot:custom-gpu-ubuntu-2204-v2,,{IMAGE}\n",
}
CREDENTIALS = (  # `sky launch` would copy these
    ".config/gcloud/credentials.db",
    ".runpod/config.toml",
    ".lambda_cloud/lambda_keys",
    ".fluidstack/api_key",
    ".cloudflare/r2.credentials",
    ".cloudflare/accountid",
)
SMALL = "--gpu", "h100:2", "--cpus", 1, "--ram", "3GB"
RUN = "run", "--fallback", "--budget", "5"

# Each look starts a process, and a launch needs the CPU.
eventually = partial(support.eventually, every_s=1)


@pytest.fixture(scope="module")
def user(cluster, tmp_path_factory):
    """Its cloud has H100s at 1.50, and its mesh has a T4 and an H100 at 2.00 and 2.25."""
    if not (BUILT / "layer.tar").exists():
        missing("tests/harness/skypilot.sh has not run")
    (layer := cluster.folder / "sky.tar").symlink_to(BUILT / "layer.tar")
    variables = ["PATH=/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin", "UV_OFFLINE=1"]
    cluster.load(images.archive(IMAGE, layer, Env=variables))
    home = tmp_path_factory.mktemp("user")
    for name, text in CATALOGUES.items():
        (path := home / ".sky/catalogs/v8" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (home / "passwd").write_text(f"root:x:0:0::{home}:/bin/sh\n")  # where ssh looks for ~, whatever HOME is
    (ssh := home / "bin/ssh").parent.mkdir()
    inner = f'mount --bind {home}/passwd /etc/passwd && exec {shutil.which("ssh")} "$@"'
    ssh.write_text(f"#!/bin/sh\nexec unshare --mount sh -c '{inner}' ssh \"$@\"\n")
    ssh.chmod(0o755)
    (home / ".kube").mkdir()
    (home / ".kube/config").write_text(cluster.admin.read_text())
    small = {"imagePullPolicy": "Never", "image": IMAGE}
    config = {
        "allowed_clouds": ["kubernetes"],
        "kubernetes": {
            "pricing": {"accelerators": {"H100": 1.5}},
            "pod_config": {"spec": {"containers": [small]}},
        },
    }
    (home / ".sky/config.yaml").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("PATH", f"{home}/bin:{BUILT}/client/bin:{os.environ['PATH']}")
        patch.setenv("SKYPILOT_DISABLE_USAGE_COLLECTION", "1")
        with subprocess.Popen(
            ["sky", "api", "start", "--foreground"], stdout=subprocess.DEVNULL, start_new_session=True
        ) as server:
            try:
                eventually(lambda: listening(46580), 120)
                subprocess.run(["sky", "check", "kubernetes"], check=True)
                for name in CREDENTIALS:
                    (home / name).parent.mkdir(parents=True, exist_ok=True)
                    (home / name).write_text("[r2]\nkey = made-up\n")
                with (buyer := Buyer(home / "mesh")).devnet("--peers", "2", "--gpus", "t4,h100"):
                    yield buyer
            finally:
                for process in (*psutil.Process(server.pid).children(recursive=True), server):
                    with suppress(psutil.Error):
                        process.kill()


def final_status(user, job):
    """A launch can take longer than one command is given."""
    return eventually(lambda: (now := user.json("status", job))["ended_ms"] and now, 400)


def test_a_job_stays_on_the_mesh_where_the_cloud_has_nothing_better(user):
    done = user.ctl(*RUN, "--gpu", "t4", "echo", "hi")
    assert (done.stdout, "staying on the mesh: SkyPilot has no such GPU" in done.stderr) == (b"hi\n", True)


def test_a_job_that_the_mesh_cannot_fill_runs_outside_and_outlives_the_agent(user, cluster, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/data").write_bytes(data := os.urandom(2_000_000))
    (tmp_path / "in/.env").write_text("hush")
    script = 'cat data; echo "$KEY $1" $(ls -A) >&2; sleep 15; cp data $MESH_OUTPUT; echo end; exit 3'
    options = (
        "--gpu",
        "h100:2",
        "--cpus",
        1,
        "--ram",
        "3GB",
        "--dir",
        tmp_path / "in",
        "--out",
        tmp_path / "out",
    )
    words = *RUN, "--detach", *options, "--secret", "KEY", "sh", "-c", script, "sh", "$(it's) `text`"
    job = user.json(*words, env={"KEY": "a $ecret"})["id"]
    eventually(lambda: cluster.get("pods", "default"), 120)
    user.ctl("agent", "stop")  # while the machine is starting
    eventually(lambda: user.ctl("logs", job).stdout or user.json("status", job)["ended_ms"], 400)
    assert user.json("status", job)["state"] == "running", user.json("status", job)["reason"]
    user.ctl("agent", "stop")
    status = final_status(user, job)
    logs, outside = user.ctl("logs", job), status["outside"]
    assert (status["exit_code"], logs.stdout, (tmp_path / "out/data").read_bytes()) == (
        3,
        data + b"end\n",
        data,
    )
    assert "a $ecret $(it's) `text` .skyignore data\n" in logs.stderr
    assert (outside["rate"], status["cost"]) == (3_000_000, 0)
    assert outside["estimated_cost"] == 3_000_000 * (outside["ended_ms"] - outside["started_ms"]) // 3_600_000
    assert b"on Kubernetes  about 0." in user.ctl("ps").stdout
    eventually(lambda: not cluster.get("pods", "default"), 60)


def test_a_job_that_is_cheaper_outside_goes_there_and_can_be_cancelled(user, cluster):
    job = user.detach(
        *RUN[1:], "--gpu", "h100", "--cpus", 1, "--ram", "3GB", "sh", "-c", "echo up; sleep 999"
    )
    eventually(lambda: user.ctl("logs", job).stdout or user.json("status", job)["ended_ms"], 400)
    status = user.json("cancel", job)
    assert (status["state"], status["outside"]["rate"], status["attempts"]) == ("cancelled", 1_500_000, [])
    eventually(lambda: not cluster.get("pods", "default"), 60)


def test_a_job_that_is_cancelled_while_it_launches_leaves_no_machine(user, cluster):
    job = user.detach(*RUN[1:], "--gpu", "h100:2", "--cpus", 1, "--ram", "3GB", "sleep", "999")
    eventually(lambda: cluster.get("pods", "default"), 60)
    assert user.json("cancel", job)["state"] == "cancelled"
    eventually(lambda: not cluster.get("pods", "default"), 60)


def test_a_job_that_times_out_gives_back_its_changes_and_never_had_credentials(user, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("same", "edited"):
        (tmp_path / "in" / name).write_text("before\n")
    script = "ls -A ~ >home; echo after >>edited; echo c >$MESH_CHECKPOINT/c"
    script += "; mkdir -p runs/1 env __pycache__; touch runs/1/model env/pyvenv.cfg __pycache__/x; sleep 999"
    options = *SMALL, "--timeout", "2s", "--dir", tmp_path / "in", "--out", tmp_path / "out"
    job = user.detach(*RUN[1:], *options, "sh", "-c", script)
    assert "Timed out after 2s" in final_status(user, job)["reason"]
    files = {str(path.relative_to(tmp_path / "out")) for path in tmp_path.glob("out/**/*") if path.is_file()}
    assert files == {"home", "edited", "runs/1/model"}
    in_home = set((tmp_path / "out/home").read_text().split())
    assert ".meshpeer" in in_home
    assert not in_home & {".kube", *(name.partition("/")[0] for name in CREDENTIALS)}


def test_extend_moves_the_machines_deadline_and_a_checkpoint_is_the_last_resort(user, tmp_path):
    script = "until first=$(cat ~/.meshpeer/until); do sleep 1; done; echo $first"
    script += "; while [ $(cat ~/.meshpeer/until) = $first ]; do sleep 1; done"
    script += "; cp ~/.meshpeer/until $MESH_CHECKPOINT"
    job = user.detach(*RUN[1:], *SMALL, "--out", tmp_path, "sh", "-c", script)
    first = int(eventually(lambda: user.ctl("logs", job).stdout, 400))
    user.ctl("extend", job, "--budget", "8")
    assert final_status(user, job)["state"] == "succeeded"
    assert int((tmp_path / "until").read_text()) - first == 3600  # 3 USD more, at 3 USD an hour


def test_a_machine_removes_itself_at_its_deadline_with_no_agent(user, cluster):
    job = user.detach(
        *RUN[1:], *SMALL, "sh", "-c", "until cat ~/.meshpeer/until; do sleep 1; done; sleep 999"
    )
    eventually(lambda: user.ctl("logs", job).stdout, 400)
    user.ctl("agent", "stop")
    (pod,) = cluster.get("pods", "default")
    long_ago = "echo 1 >~/.meshpeer/until"
    cluster.kubectl("exec", "-n", "default", pod["metadata"]["name"], "--", "sh", "-c", long_ago)
    eventually(lambda: not cluster.get("pods", "default"), 300)
    assert user.json("cancel", job)["ended_ms"]
