"""Fixtures: chains, devnets and a Docker site."""

import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings
from site_with_docker import Site
from support import Buyer, eventually

from meshpeer.simulations.dev_chain import DevChain
from meshpeer.simulations.devnet import free_ports, listening

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_finish():
    sys.setrecursionlimit(1000)  # the x402 SDK's imports raise it, as web3's do


@pytest.fixture(autouse=True)
def _no_real_home(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHPEER_HOME", str(tmp_path / "unused-home"))


def _node(kind):
    (port,) = free_ports(1)
    if kind == "embedded":
        command = [sys.executable, "-m", "meshpeer.simulations.embedded_chain", str(port)]
    elif shutil.which("anvil"):
        command = ["anvil", "--host", "127.0.0.1", "--port", str(port), "--silent"]
    else:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("anvil is not on PATH")
    with subprocess.Popen(command) as node:
        try:
            eventually(lambda: listening(port), 60)
            yield DevChain(f"http://127.0.0.1:{port}")
        finally:
            node.kill()


@pytest.fixture(scope="session")
def embedded():
    yield from _node("embedded")


@pytest.fixture(scope="session")
def anvil():
    yield from _node("anvil")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A devnet for tests that leave it as they found it. Its second buyer is `shared.other`."""
    buyer = Buyer(tmp_path_factory.mktemp("buyer"))
    buyer.other = Buyer(tmp_path_factory.mktemp("other"))
    with buyer.devnet("--gpus", "h100:2,h100:2,a100:1", "--buyer", buyer.other.home):
        yield buyer


@pytest.fixture
def buyer(tmp_path):
    """An empty home."""
    fresh = Buyer(tmp_path / "home")
    yield fresh
    if fresh.home.exists():
        fresh.ctl("agent", "stop")


@pytest.fixture(scope="session")
def site():
    """A real Docker engine and registries, in network namespaces of their own."""
    if lacking := Site.lacking():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Docker tests need {lacking}")
    with Site() as built:
        yield built
