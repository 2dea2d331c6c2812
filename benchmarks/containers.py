"""A paid job in a container, against `docker run --rm` of the same image on the same network."""

import shutil
import subprocess
import tempfile
import time
from functools import partial

from figures import in_turn, row
from site_with_docker import IMAGE, Site
from support import BIN, Buyer

from meshpeer.sdk import Mesh

SETTLE_S = 0.3  # for what a contender leaves to the background


def by_command(*command):
    time.sleep(SETTLE_S)
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"hi\n"
        return time.perf_counter() - began


def by_sdk(mesh):
    time.sleep(SETTLE_S)
    began = time.perf_counter()
    with mesh.attach(["echo", "hi"], image=IMAGE) as (_, log):
        (took,) = (time.perf_counter() - began for item in log if item == ("stdout", b"hi\n"))
    return took


def container_starts():
    if lacking := Site.lacking():
        print(f"The Docker figures need {lacking}.")
        return
    with Site() as site, tempfile.TemporaryDirectory() as home:
        inside = (*site.inside, "env", f"DOCKER_HOST={site.url}", f"MESHPEER_HOME={home}")
        buyer = Buyer(home, inside)
        with buyer.devnet("--runtime", "docker"):
            buyer.ctl("run", "--image", IMAGE, "true")  # the pull, the challenge and the deposit
            # The image is here by digest, not by tag, so each job asks the registry, as by default.
            (image,) = site.api.images(quiet=True)
            network = next(each["Name"] for each in site.api.networks() if each["Name"].startswith("mp"))
            ours = (*inside, BIN / "meshctl", "run", "--image", IMAGE, "echo", "hi")
            theirs = (
                *inside,
                shutil.which("docker"),
                "run",
                "--rm",
                "--network",
                network,
                image,
                "echo",
                "hi",
            )
            with Mesh(home) as mesh:
                contenders = partial(by_command, *ours), partial(by_sdk, mesh), partial(by_command, *theirs)
                cli, sdk, docker = in_turn(21, *contenders)
    yield row("container's first output, by SDK", sdk, docker, "docker run --rm", "ms", 1000, 1.2)
    yield row("the same by meshctl", cli, docker, "docker run --rm", "ms", 1000, 1.2)
