"""Images on a cluster whose pods have user namespaces."""

import json
from functools import partial

import psutil
import pytest
from cluster import LOGIN, OPEN, PRIVATE_IMAGE
from images import ACCOUNTS, busybox_layer
from packages import python_layer, wheel
from support import eventually
from watched import Watched

from meshpeer.peer.runtimes.kubernetes import specs
from meshpeer.protocol.errors import Refused

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(300)]

WITH_ACCOUNTS = partial(busybox_layer, files=ACCOUNTS)


@pytest.fixture(scope="module")
def fleet(cluster, tmp_path_factory):
    with cluster.chart_and_buyer(tmp_path_factory.mktemp("renter"), user_namespace=True) as buyer:
        yield buyer


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_root_in_a_job_has_its_image_and_is_not_the_nodes_root(fleet, cluster):
    image = cluster.publish(f"{OPEN}/root:1", WITH_ACCOUNTS, Env=["PATH=/root/conda/bin:/bin"])
    forbidden = "mknod /disk b 8 0 || mount -t tmpfs none /bin || ip link set lo down || hostname other"
    script = f"chown app /bin && echo $(id -u) $HOME $(python) $({forbidden} || echo refused)"
    job = fleet.detach("--image", image, "sh", "-c", f"{script}; exec sleep 987")
    assert eventually(lambda: fleet.ctl("logs", job).stdout.partition(b"\n")[0], 60)
    assert fleet.ctl("logs", job).stdout == b"0 /root the python of conda refused\n"
    (process,) = (
        each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "987"]
    )
    assert process.uids().real >= 65_536
    fleet.ctl("cancel", job)
    assert {each["check"]: each["ok"] for each in json.loads(fleet.host("doctor"))}["images"]


def test_a_job_is_its_images_user_and_runs_its_entrypoint_in_its_workdir(fleet, cluster, tmp_path):
    script = 'echo $(whoami) $(pwd) "$@"; cat ~/.cache/model /data/seed; touch /bin/new || echo new >result'
    settings = {"User": "app", "WorkingDir": "/home/app", "Volumes": {"/data": {}}, "Cmd": ["default"]}
    image = cluster.publish(f"{OPEN}/app:1", WITH_ACCOUNTS, Entrypoint=["sh", "-c", script, "-"], **settings)
    baked = b"baked weights\nunder a volume\n"
    assert (
        fleet.ctl("run", "--image", image, "--out", tmp_path / "a").stdout
        == b"app /home/app default\n" + baked
    )
    ran = fleet.ctl("run", "--image", image, "--keep-entrypoint", "--out", tmp_path / "b", "--", "--flag")
    assert ran.stdout == b"app /mesh/work --flag\n" + baked
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b") == {"result": "new\n"}


def test_a_private_images_own_command_is_read_with_its_login(fleet):
    ran = fleet.ctl("run", "--image", PRIVATE_IMAGE, "--registry-login", "KEY", env={"KEY": LOGIN})
    assert ran.stdout.decode() == f"{PRIVATE_IMAGE}\n"


def test_what_a_job_writes_to_its_image_counts_towards_its_disk(fleet):
    script = "for n in 1 2 3 4 5; do head -c 60000000 /dev/zero >/bin/$n; done; sleep 99"
    assert "of disk" in fleet.ctl("run", "sh", "-c", script, code=125).stderr


def test_a_setup_scripts_changes_to_the_image_serve_the_next_pod(fleet, cluster, tmp_path):
    image = cluster.publish(f"{OPEN}/python:1", python_layer, Env=["PATH=/usr/local/bin:/bin"])
    wheel(tmp_path / "wheels", "alpha", "1.0")
    (tmp_path / "requirements.txt").write_text("--no-index\n--find-links wheels\nalpha")
    setup = (
        "echo ran setup; mkdir -p /opt/tool; echo new >/opt/tool/file; chown 7:8 /opt/tool/file; rm /ballast"
    )
    setup += "; rm /bin/rev; echo 'echo replaced' >/bin/rev; chmod +x /bin/rev; echo mine >~/.config"
    options = "--image", image, "--dir", tmp_path, "--requirements", "requirements.txt", "--setup", setup
    script = "python -m alpha && stat -c %u:%g /opt/tool/file && /bin/rev && cat ~/.config && ! ls /ballast"
    first, second = (fleet.ctl("run", *options, "sh", "-c", script) for _ in range(2))
    assert first.stdout == second.stdout == b"7:8\nreplaced\nmine\n"
    assert ("ran setup" in first.stderr, "ran setup" in second.stderr) == (True, False)


async def test_no_job_runs_if_the_cluster_ignores_the_request_for_a_namespace(
    fleet, cluster, nursery, tmp_path, monkeypatch
):
    make_pod = specs.pod

    def without_namespace(*arguments):
        pod = make_pod(*arguments)
        del pod["spec"]["hostUsers"]
        return pod

    monkeypatch.setattr(specs, "pod", without_namespace)
    async with cluster.runtime(tmp_path, user_namespace=True) as runtime:
        with pytest.raises(Refused, match="gave it no user namespace"):
            await Watched().start(nursery, runtime, tmp_path, "id")
