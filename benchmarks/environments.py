"""A job that needs PyTorch and transformers, beside Docker and pip."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from real_images import import_layer, serve_index
from site_with_docker import INTERNET, Site
from support import Buyer

from meshpeer.cli.render import table

FIRST_RUNS, LATER_RUNS = 3, 9
SCRIPTS = {
    "imports": "import torch; from transformers import AutoModel, AutoTokenizer; print('ready')",
    "prints at once": "print('ready')",
}


def seconds_to_first_line(start):
    os.sync()  # so that neither side pays for the other's writes
    began = time.perf_counter()
    with start() as process:
        line = process.stdout.readline()
        took_s = time.perf_counter() - began
        process.communicate()
    assert (line, process.returncode) == (b"ready\n", 0)
    return took_s


class Contest:
    def __init__(self, site, buyer, folder):
        self.site, self.buyer, self.folder = site, buyer, folder
        self.image = import_layer(site, "slim.tar", "slim")
        self.variables = f"PIP_INDEX_URL={serve_index(site)}", f"PIP_TRUSTED_HOST={INTERNET}"

    def flags(self):
        return [word for variable in self.variables for word in ("--env", variable)]

    def docker(self, *words):
        command = [
            "docker",
            "--host",
            self.site.url,
            "run",
            *self.flags(),
            "-v",
            f"{self.folder}:/job",
            *words,
        ]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def docker_with_pip(self, name):
        script = 'pip install -q --no-cache-dir -r /job/requirements.txt && python -c "$0"'
        return self.docker("--name", name, self.image, "sh", "-c", script, SCRIPTS["imports"])

    def meshctl(self, script):
        options = "--image", self.image, "--dir", self.folder, "--requirements", "requirements.txt"
        return self.buyer.spawn(
            "run", *options, *self.flags(), "--", "python", "-c", script, stderr=subprocess.DEVNULL
        )

    def first_runs(self):
        for number in range(FIRST_RUNS):
            (self.folder / "requirements.txt").write_text(f"# {number}\ntorch\ntransformers\n")
            yield (
                seconds_to_first_line(lambda: self.meshctl(SCRIPTS["imports"])),
                seconds_to_first_line(lambda number=number: self.docker_with_pip(f"pip-{number}")),
            )
        self.site.api.commit("pip-0", "prebuilt", "1")

    def later_runs(self, script):
        for _ in range(LATER_RUNS):
            yield (
                seconds_to_first_line(lambda: self.meshctl(script)),
                seconds_to_first_line(lambda: self.docker("--rm", "prebuilt:1", "python", "-c", script)),
            )


def row(name, pairs):
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}"


def main():
    with Site() as site, tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        buyer = Buyer(home, (*site.inside, "env", f"DOCKER_HOST={site.url}"))
        with buyer.devnet("--peers", "1", "--gpus", "h100", "--runtime", "docker"):
            contest = Contest(site, buyer, Path(folder))
            rows = [row("first run, against pip", contest.first_runs())]
            rows += (
                row(f"later run that {name}", contest.later_runs(text)) for name, text in SCRIPTS.items()
            )
    print(table(("WORK", "MESHCTL", "DOCKER", "RATIO"), rows))


if __name__ == "__main__":
    main()
