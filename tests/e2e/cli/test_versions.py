"""A command meets an agent or a provider of another version, or a damaged file."""

import pytest
from support import Buyer

from meshpeer.protocol.version import VERSION


@pytest.fixture(scope="module")
def buyer(tmp_path_factory):
    with (made := Buyer(tmp_path_factory.mktemp("versions"))).devnet("--peers", "1"):
        yield made


def pretend(lock, version):
    """Version 0.4.0 wrote only its pid."""
    with lock.open("r+") as file:
        file.truncate(10)
        file.seek(10)
        file.write(version)


def test_an_older_agent_is_replaced_once_it_has_no_job(buyer):
    before = buyer.json("agent", "status")
    job = buyer.detach("sleep", "99")
    pretend(lock := buyer.home / "agent.lock", "")
    assert f"is 0.4.0 or older, and this program is {VERSION}" in buyer.ctl("ps", code=1).stderr
    pretend(lock, VERSION)
    buyer.ctl("cancel", job)
    buyer.ctl("wait", job, code=125)
    pretend(lock, "99.0.0")
    assert "Upgrade meshpeer here" in buyer.ctl("ps", code=1).stderr
    pretend(lock, "")
    assert buyer.json("ps")[0]["id"] == job
    after = buyer.json("agent", "status")
    assert (after["pid"] != before["pid"], after["version"]) == (True, VERSION)


def test_an_older_provider_is_named_and_can_still_be_drained(buyer):
    (host,) = buyer.hosts
    assert host.json("status")["version"] == VERSION
    pretend(host.home / "provider.lock", "")
    for command in ("status", "leases", "earnings", "doctor"):
        assert "Restart it" in host.ctl(command, code=1).stderr
    host.ctl("maintenance", "--at", "3h", code=1)
    assert host.json("maintenance") is None
    assert host.json("drain", "--wait")["leases"] == 0


def test_the_service_has_this_home_and_gives_plain_processes_no_capability(buyer):
    (host,) = buyer.hosts
    lines = host.json("install-service", "--print")["unit"].splitlines()
    assert {f'Environment="MESHPEER_HOME={host.home}"', "AmbientCapabilities="} <= set(lines)


@pytest.mark.parametrize("name", ["maintenance.json", "price.json", "denied"])
def test_a_damaged_file_is_named_and_a_refused_command_changes_nothing(buyer, name):
    (host,) = buyer.hosts
    pretend(host.home / "provider.lock", VERSION)
    (host.home / name).write_text('{"starts')
    assert name in host.ctl("deny", f"0x{'12' * 20}", code=2).stderr
    (host.home / name).unlink()
    assert not (host.home / "denied").exists()
