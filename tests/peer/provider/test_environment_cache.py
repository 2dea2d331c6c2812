"""What a host keeps of its environments, on a real disk and database."""

import os
from types import SimpleNamespace

import pytest

from meshpeer.ledger.database import Database
from meshpeer.peer.provider.environments.cache import KEEP_UNUSED_MS, EnvironmentCache, Key
from meshpeer.peer.runtimes.process.python_layers import PythonLayers
from meshpeer.peer.transfer.disk import DiskFiles


class Host:
    def __init__(self, folder):
        self.now_ms = 0
        self.root = folder / "environments"
        clock = SimpleNamespace(now_ms=lambda: self.now_ms, random=os.urandom)
        self.system = SimpleNamespace(db=Database(str(folder / "db")), files=DiskFiles(), clock=clock)
        self.restart()

    def restart(self):
        self.cache = EnvironmentCache(self.system, self.root)

    async def build(self, name):
        self.now_ms += 1
        folder = await self.cache.begin(key(name), name)
        self.cache.mark_built(folder, 100, 5000)
        return folder

    async def left_after_tidy(self, *leases):
        await self.cache.tidy(PythonLayers("", self.root), leases, 250)
        return set(self.root.iterdir())


def key(name):
    return Key("buyer", name.encode(), "image")


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


async def test_the_least_recently_used_goes_first_unless_a_lease_has_it(host):
    first, second, third = [await host.build(name) for name in "abc"]
    assert await host.left_after_tidy("a", "b", "c") == {first, second, third}
    assert await host.left_after_tidy("a") == {first, third}
    assert (host.cache.take(key("b"), "new"), host.cache.saved_ms("buyer", b"b")) == (None, 0)
    host.now_ms += KEEP_UNUSED_MS + 1
    assert host.cache.take(key("a"), "new") == first
    assert await host.left_after_tidy() == {first}


async def test_only_its_own_buyer_gets_it_or_hears_of_it_and_only_on_the_same_image(host):
    await host.build("a")
    assert [host.cache.saved_ms(buyer, b"a") for buyer in ("buyer", "other")] == [5000, 0]
    assert host.cache.take(key("a")._replace(buyer="other"), "lease") is None
    assert host.cache.take(key("a")._replace(base="newer image"), "lease") is None


async def test_a_restart_keeps_only_what_had_reached_the_disk(host):
    await host.cache.make_safe(safe := await host.build("a"))
    await host.build("b")
    await host.cache.begin(key("c"), "c")
    host.restart()
    assert [host.cache.take(key(name), name) for name in "abc"] == [safe, None, None]
    assert await host.left_after_tidy() == {safe}
