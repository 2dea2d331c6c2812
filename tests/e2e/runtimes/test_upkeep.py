"""What goes wrong on a Docker host over months, and what its operator does about it."""

import os
import signal
import subprocess
import threading
import time
from datetime import datetime

import pytest
from hosts import PullingHosts
from site_with_docker import INTERNET, OPEN, Site
from support import alive, eventually

from meshpeer.cli.provider.upkeep import parse_moment_ms
from meshpeer.peer.runtimes.docker import watchdog
from meshpeer.peer.runtimes.docker.unattended import OWNER
from meshpeer.protocol.errors import InputError

RECORD_KNOWN_S = 90  # a buyer that misses the gossip has the record after its next pull


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    with (
        Site(engine_disk="1600m") as site,
        PullingHosts(tmp_path_factory.mktemp("upkeep"), site, "--peers", "1") as opened,
    ):
        yield opened


def advice(host):
    return " ".join(host.json("status")["advice"])


def test_a_stopped_engine_is_named_and_costs_a_job_neither_its_result_nor_its_retries(market):
    buyer, host = market.buyer, market.host
    script = "trap 'exit 0' TERM; cd $MESH_CHECKPOINT; [ -e a ] || { touch a; sleep 99 & wait; }"
    running = market.detach("--retries", "1", script=f"{script}; echo finished")
    eventually(lambda: buyer.json("status", running)["checkpoint_ms"])
    market.site.stop_engine()
    eventually(lambda: "Docker does not answer" in advice(host))
    queued = market.detach("--retries", "0", script="true")
    assert b"Start it" in host.ctl("doctor", code=1).stdout
    market.site.start_engine()
    assert [len(buyer.json("wait", job)["attempts"]) for job in (running, queued)] == [2, 1]
    assert buyer.ctl("logs", running).stdout.endswith(b"finished\n")
    eventually(lambda: not market.site.api.containers(all=True))
    assert "its container engine stopped or failed" in host.json("history")[-1]["lost_leases"]


def test_what_a_prune_takes_is_put_back(market):
    market.run(script="true")
    market.site.docker("system", "prune", "--all", "--force")
    fetch = f"wget -qO- http://{INTERNET}:8000/"
    assert market.ctl("run", "--retries", "0", script=fetch).stdout == b"reached"
    market.site.docker("system", "prune", "--all", "--force")
    assert {each["check"]: each["ok"] for each in market.host.json("doctor")}["runtime"]


def test_images_give_way_to_the_engines_own_disk_and_a_full_one_stops_the_bids(market):
    host, site = market.host, market.site
    site.publish(name := f"{OPEN}/large:1", ballast=60_000_000)
    market.buyer.ctl("run", "--image", name, "true")
    assert host.json("disk")["used_bytes"]["images"] > 60e6
    with site.engine_disk_filled():
        eventually(lambda: "Make room" in advice(host))
        job = market.detach("--retries", "0", script="true")
    market.buyer.ctl("wait", job)
    cleaned = host.json("clean")
    assert (cleaned["freed_bytes"] > 60e6, cleaned["used_bytes"]["images"]) == (True, 0)
    market.run(script="true")


def test_an_operator_sees_evicts_and_denies_a_tenant(market):
    buyer, host = market.buyer, market.host
    script = f"wget -qO- http://{INTERNET}:8000/; echo; head -c 5000000 /dev/zero >big; sleep 99"
    job = market.detach("--retries", "0", script=script)
    (tenant,) = eventually(lambda: [each for each in host.json("leases") if each["received_bytes"]])
    assert (tenant["image"], tenant["disk_bytes"] > 5e6) == (market.image[1], True)
    short_id = host.ctl("leases").stdout.decode().splitlines()[1].split()[1]
    host.ctl("deny", short_id)
    host.ctl("evict", tenant["id"][:8])
    assert "its operator evicted the job" in buyer.json("wait", job, code=125)["reason"]
    assert "not on its allow list" in market.ctl("run", script="true", code=125).stderr
    host.ctl("deny", "--undo", short_id)
    market.run(script="true")
    assert "does not name one lease" in host.ctl("evict", "ffff", code=1).stderr


def test_a_reload_changes_the_rules_and_keeps_a_price_that_was_set_live(market):
    host = market.host
    (market.site.folder / "www/big").write_bytes(bytes(4_000_000))
    host.ctl("price", "3")
    with market.configured(min_price=1_000_000, region="eu", docker={"bandwidth": 1_000_000}) as keys:
        assert keys == {"applied": ["min_price", "docker.bandwidth"], "needs_restart": ["region"]}
        job = market.run(script=f"wget -qO /dev/null http://{INTERNET}:8000/big")
        assert (job["attempts"][0]["price"], job["attempts"][0]["billed_ms"] > 2000) == (3_000_000, True)
    config = host.home / "meshpeer.toml"
    config.write_text(f"prise = 1\n{(text := config.read_text())}")
    assert "prise" in host.ctl("reload", code=2).stderr
    os.kill(pid := host.json("status")["pid"], signal.SIGHUP)
    eventually(lambda: "not reloaded" in (host.home / "provider.log").read_text())
    config.write_text(text)
    host.ctl("price", "configured")
    assert host.json("status")["pid"] == pid


def test_maintenance_is_announced_lasts_through_a_restart_and_can_be_cancelled(market):
    host = market.host
    announced = host.json("maintenance", "--at", "1h", "--for", "30m")
    eventually(lambda: b"goes down in 5" in market.buyer.ctl("offers").stdout, RECORD_KNOWN_S, 0.5)
    market.restart_provider(host)
    assert host.json("status")["downtime"] == announced
    refused = market.ctl("run", "--timeout", "2h", script="true", code=125)
    assert "before your --timeout" in refused.stderr
    assert host.json("maintenance", "--cancel") is None
    market.run("--timeout", "2h", script="true")
    assert not [addr for addr in host.json("status")["addrs"] if "/172." in addr]


def test_no_container_computes_for_long_without_its_provider(market):
    host, api = market.host, market.site.api
    market.buyer.first_line(job := market.detach("--retries", "0", script="echo up; sleep 99"))
    os.kill(pid := host.json("status")["pid"], signal.SIGKILL)
    eventually(lambda: not alive(pid))
    assert str(host.home).encode() in host.ctl("status", code=1).stdout
    assert "has left 1 container" in host.ctl("drain", "--wait", code=1).stderr
    eventually(lambda: [each["State"] for each in api.containers()] == ["paused"], 30)
    assert (host.json("drain", "--now", "--wait")["leases"], api.containers()) == (0, [])
    market.buyer.ctl("cancel", job)
    host.ctl("drain", "--undo")
    market.start(host)


def test_a_hung_provider_is_killed_and_a_live_one_is_not(market, monkeypatch):
    host = market.host
    market.buyer.first_line(job := market.detach("--retries", "0", script="echo up; sleep 99"))
    (container,) = market.site.api.containers()
    label = f"{OWNER}={container['Labels'][OWNER]}"
    (lock,) = host.home.rglob("mp*.lock")
    pid = host.json("status")["pid"]
    monkeypatch.setattr(watchdog, "HUNG_AFTER_S", 8)  # a second watchdog, less patient than the provider's
    engine = market.site.api._custom_adapter.socket_path
    threading.Thread(target=watchdog.main, args=(str(lock), engine, label), daemon=True).start()
    time.sleep(10)
    assert alive(pid)
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: not alive(pid), 30)
    market.buyer.ctl("cancel", job)
    market.start(host)
    host.ctl("drain", "--now", "--wait")
    host.ctl("drain", "--undo")


def test_a_retired_host_leaves_no_money_image_network_or_rule_behind(market):
    buyer, host, site = market.buyer, market.host, market.site
    eventually(lambda: buyer.json("offers"), RECORD_KNOWN_S, 0.5)
    market.run(script="true")
    done = host.json("retire", "--yes")
    assert (done["refunded"] > 0, done["gas_wei"] > 99 * 10**18) == (True, True)
    earned = host.json("earnings", "--reconcile")
    assert (earned["unclaimed"], earned["awaiting_payout"], earned["reconciliation"]["agrees"]) == (
        0,
        0,
        True,
    )
    time.sleep(1)
    networks = [each["Name"] for each in site.api.networks()]
    rules = subprocess.check_output([*site.inside, "nft", "list", "tables"], text=True)
    assert (site.api.images(), sorted(networks), " mp" in rules) == ([], ["bridge", "host", "none"], False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now", "2027-03-01 12:00"),
        ("in 90m", "2027-03-01 13:30"),
        ("22:00", "2027-03-01 22:00"),
        ("9:30", "2027-03-02 09:30"),
        ("2027-04-01", "2027-04-01 00:00"),
        ("2027-04-01t08:00+02:00", "2027-04-01 06:00Z"),
        ("2027-04-01 08:00 utc", "2027-04-01 08:00Z"),
        ("01/04/2027", None),
        ("9", None),
        ("9:", None),
    ],
)
def test_a_time_is_read_as_people_write_it(text, expected):
    now = datetime(2027, 3, 1, 12)
    if expected is None:
        with pytest.raises(InputError, match="is not a time"):
            parse_moment_ms(text, now)
    else:
        assert parse_moment_ms(text, now) == 1000 * datetime.fromisoformat(expected).timestamp()
