"""Images with Debian, conda, PyTorch and Jupyter in them. `meshctl run` must do what `docker run` does."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import constants
from real_images import BUILT, INDEX, import_layer, import_shapes, serve_index
from site_with_docker import Site
from support import TINYLM, Buyer, eventually

pytestmark = [pytest.mark.images, pytest.mark.timeout(600)]

WHO = "id -u; echo $HOME; command -v python"


@pytest.fixture(scope="module")
def site():
    with Site() as built:
        import_shapes(built)
        built.index = serve_index(built)
        yield built


@pytest.fixture(scope="module")
def renter(site, tmp_path_factory):
    buyer = Buyer(tmp_path_factory.mktemp("renter"), (*site.inside, "env", f"DOCKER_HOST={site.url}"))
    buyer.index = "--env", f"PIP_INDEX_URL={site.index}"
    with buyer.devnet("--peers", "1", "--gpus", "h100", "--runtime", "docker"):
        yield buyer


def docker_run(site, *words):
    command = ["docker", "--host", site.url, "run", "--rm", *words]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def conda_install():
    (package,) = (BUILT / "index").glob("*.conda")
    fetch = f"curl -sSo /tmp/{package.name} {INDEX}/{package.name}"
    return f"{fetch} && conda install -qy --offline /tmp/{package.name} >/dev/null"


APT_INSTALL = f"curl -sSo /tmp/hello.deb {INDEX}/hello.deb && apt-get install -qq /tmp/hello.deb >/dev/null"


@pytest.mark.parametrize(
    ("shape", "script"),
    [
        ("pytorch", "CONDA_INSTALL; python -c 'import torch, toolz; print(torch.ones(3).sum())'"),
        ("ngc", f"{APT_INSTALL}; hello; python -c 'import numpy; print(numpy.__file__)'"),
        (
            "jupyter",
            "CONDA_INSTALL; python -c 'import toolz; print(toolz)'; touch ~/a; jupyter lab --version",
        ),
    ],
    ids=["pytorch", "ngc", "jupyter"],
)
def test_a_job_installs_and_runs_as_in_docker(renter, site, shape, script):
    command = "bash", "-ec", f"{WHO}; {script}".replace("CONDA_INSTALL", conda_install())
    expected = docker_run(site, f"{shape}:1", *command)
    assert renter.ctl("run", "--image", f"{shape}:1", "--keep-entrypoint", "--", *command).stdout == expected


def page_of(renter, job, path):
    url = eventually(lambda: (status := renter.json("status", job))["ready"] and status["url"], 120)
    try:
        return subprocess.check_output(
            [*renter.inside, "busybox", "wget", "-qO-", f"{url.rstrip('/')}{path}"]
        )
    finally:
        renter.ctl("cancel", job)


def test_an_images_own_server_is_a_service(renter):
    job = renter.detach("--image", "vllm:1", "--port", "8000", "--keep-entrypoint", "--", "-d", "/etc")
    assert page_of(renter, job, "/debian_version").startswith(b"12")


@pytest.mark.parametrize(
    ("shape", "wanted", "command", "installed"),
    [
        ("pytorch", "torch\nsafetensors", ["torchrun", "--standalone", "show.py"], ["safetensors"]),
        ("ngc", "numpy\nsafetensors", ["python", "show.py"], ["safetensors"]),
        ("vllm", "pytest\nsafetensors", ["pytest", "-qs", "show.py"], ["safetensors"]),
    ],
    ids=["pytorch", "ngc", "vllm"],
)
def test_requirements_add_to_what_the_image_has(renter, tmp_path, shape, wanted, command, installed):
    (tmp_path / "requirements.txt").write_text(wanted)
    (tmp_path / "show.py").write_text("import safetensors\nprint(safetensors.__file__)\ndef test(): pass")
    options = "--image", f"{shape}:1", "--dir", tmp_path, "--requirements", "requirements.txt"
    ran = renter.ctl("run", *options, *renter.index, "--", *command)
    assert ran.stdout.startswith(b"/mesh/env/")
    assert [line[3:].partition("==")[0] for line in ran.stderr.splitlines() if line[:3] == " + "] == installed


def test_jupyter_keeps_its_pages_and_its_kernel_has_the_requirements(renter, tmp_path):
    (tmp_path / "requirements.txt").write_text("safetensors")
    (tmp_path / "cell.py").write_text("import safetensors, toolz; print('imported')")
    options = "--image", "jupyter:1", "--dir", tmp_path, "--requirements", "requirements.txt", *renter.index
    options += "--setup", conda_install()
    assert b"imported" in renter.ctl("run", *options, "jupyter", "run", "cell.py").stdout
    assert b"<title>JupyterLab</title>" in page_of(renter, renter.detach(*options, "--port", "8888"), "/lab")


def test_the_example_fine_tunes_from_a_script_and_a_requirements_file(renter, site, tmp_path):
    hub = Path(constants.HF_HUB_CACHE, "models--sentence-transformers--all-MiniLM-L6-v2")
    code = shutil.copytree(TINYLM.parent / "finetune", tmp_path / "code")
    weights = next(hub.glob("snapshots/*/model.safetensors"))
    shutil.copytree(weights.parent, code / "base")  # the job can reach no hub
    options = "--image", import_layer(site, "slim.tar", "slim"), "--dir", code, *renter.index
    options += "--requirements", "requirements.txt", "--setup", APT_INSTALL, "--out", tmp_path / "out"
    options += "--checkpoint", "checkpoints", "--outputs", "model", "--outputs", "metrics.json"
    with renter.spawn("run", *options, "--", "sh", "-c", "hello && python train.py --model base") as training:
        _, news = training.communicate()
    assert training.returncode == 0, news.decode()
    assert json.loads((tmp_path / "out/metrics.json").read_text())["eval_accuracy"] > 0.8
    assert (tmp_path / "out/model/model.safetensors").stat().st_size > 80e6
