"""Fixtures: chains, devnets and a Docker site."""

import os
import sys

import pytest
from cluster import Cluster
from hypothesis import settings
from site_with_docker import Site
from support import Buyer, chain_node

from meshpeer.sdk import Mesh
from meshpeer.simulations.dev_chain import DevChain

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.register_profile("long", deadline=None, database=None, max_examples=20_000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_collection_finish():
    sys.setrecursionlimit(1000)  # the x402 SDK's imports raise it, as web3's do


@pytest.fixture(autouse=True)
def _no_real_home(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHPEER_HOME", str(tmp_path / "unused-home"))


@pytest.fixture(scope="session")
def embedded():
    with chain_node("embedded") as url:
        yield DevChain(url)


@pytest.fixture(scope="session")
def anvil():
    with chain_node("anvil") as url:
        yield DevChain(url)


@pytest.fixture
def own_anvil():
    with chain_node("anvil") as url:
        yield DevChain(url)


@pytest.fixture(scope="session")
def given_node():
    return DevChain(os.environ["MESHPEER_TEST_RPC"])


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A devnet for tests that leave it as they found it. Its second buyer is `shared.other`."""
    buyer = Buyer(tmp_path_factory.mktemp("buyer"))
    buyer.other = Buyer(tmp_path_factory.mktemp("other"))
    with buyer.devnet("--gpus", "h100:2,h100:2,a100:1", "--buyer", buyer.other.home):
        yield buyer


@pytest.fixture
def mesh(shared):
    with Mesh(shared.home) as opened:
        yield opened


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
    with Site() as built:
        yield built


@pytest.fixture(scope="session")
def plain_site():
    """The same, with an engine as it is installed: with no user namespace."""
    with Site(remapped=False) as built:
        yield built


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as built:
        yield built
