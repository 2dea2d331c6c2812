"""Outside prices, for a buyer and for an operator; and subletting."""

import os
import signal
import time
from contextlib import contextmanager

import pytest
import tomli_w
from price_servers import AKASH, VAST, PriceServers, akash, catalogue, vast
from support import Buyer, alive, eventually

from meshpeer.cli.price_feed import read_prices
from meshpeer.protocol.errors import InputError

AKASH_LIST = f"{AKASH}/v1/gpu-prices"


@pytest.fixture
def system(tmp_path, monkeypatch):
    with PriceServers() as servers:
        for name, value in servers.env.items():
            monkeypatch.setenv(name, value)
        with (buyer := Buyer(tmp_path / "home", servers.inside)).devnet("--peers", "1", "--gpus", "h100:2"):
            yield servers, buyer, buyer.hosts[0]


@contextmanager
def running(host, top="", sections=""):
    """The devnet's provider, started again with more settings."""
    config = host.home / "meshpeer.toml"
    config.write_text(f"{top}\n{config.read_text()}\n{sections}")
    if alive(pid := int((host.home / "provider.lock").read_text()[:10])):
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: not alive(pid))
    with (host.home / "log").open("a") as log, host.spawn("run", stderr=log) as process:
        try:
            eventually(lambda: b'"gpus"' in host.spawn("status", "--json").communicate()[0])
            yield process
        finally:
            process.terminate()


def test_a_buyer_compares_only_when_asked_and_a_dead_feed_is_named(system):
    servers, buyer, _ = system
    assert "outside.sources" in buyer.ctl("offers", "--compare", code=1).stderr
    assert servers.asked == []
    servers.pages = {
        AKASH_LIST: akash(("h100", 1.5), ("a100", 0.0001), ("h200", None), ("b200", 4, 0), ("gtx1070", 0.1)),
        f"{VAST}/api/v0/bundles/": vast(3.6),
        **catalogue(
            "aws",
            "p5.48xlarge,us-east-1,55.04,192,2048,8,H100,80,False,,nvidia,,x86",
            "p5.48xlarge,eu-west-2,71.52,192,2048,8,H100,80,False,,nvidia,,x86",
            "p5.48xlarge,us-east-1,11.00,192,2048,8,H100,80,True,,nvidia,,x86",
            "m5.large,us-east-1,0.096,2,8,0,,,False,,,,x86",
        ),
    }
    (buyer.home / "own.csv").write_text("gpu,price\nh100,2.25\n")
    sources = '["Akash", "AWS", "Vast.ai", "runpod", "own.csv"]'
    (buyer.home / "meshctl.toml").write_text(f"outside.sources = {sources}")
    found = buyer.json("offers", "--compare")
    assert [
        (p["market"], p["gpu_count"], p["price"], p["mesh_price"], p["stale"]) for p in found["prices"]
    ] == [
        ("akash", 1, 1_500_000, 2_000_000, False),
        ("vastai", 2, 1_800_000, 2_000_000, False),
        ("file", 1, 2_250_000, 2_000_000, False),
        ("aws", 8, 6_880_000, 2_000_000, False),
    ]
    assert [(s["name"], "503" in s["problem"]) for s in found["sources"] if s["problem"]] == [
        ("runpod", True)
    ]
    servers.pages, servers.asked = {}, []
    buyer.ctl("agent", "stop")
    lines = buyer.ctl("offers", "--compare", "--gpu", "h100:2").stdout.decode().splitlines()
    assert ([line.split()[0] for line in lines if line], servers.asked) == (
        ["WHERE", "vastai", "mesh,", "aws", "runpod:"],
        [],
    )


@pytest.mark.parametrize(
    "text",
    [
        "gpu,price\nh100,2.5\n",
        "\ufeffOur quotes\r\n\r\nGPU;Price\r\nH100;2,50\r\n;\r\n",
        "Price\tGpu\n$2.50\tNVIDIA H100\n",
    ],
)
def test_a_file_of_prices_as_people_save_it(tmp_path, text):
    (path := tmp_path / "prices.csv").write_text(text)
    assert [(each.gpu.family, each.price) for each in read_prices(str(path))] == [("h100", 2_500_000)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu,cost\nh100,2", "columns gpu and price"),
        ("gpu,price\nh1oo,2", "Did you mean"),
        ("gpu,price\nh100,250", "0.02 to 100"),
    ],
)
def test_a_bad_file_of_prices_is_named(tmp_path, text, cause):
    (path := tmp_path / "prices.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_prices(str(path))


def test_a_price_follows_the_feed_but_not_below_the_floor_nor_when_absurd_or_stale(system):
    _, buyer, host = system
    (feed := host.home / "feed.csv").write_text("gpu,price\nh100,3.00")

    def price_becomes(price):
        eventually(lambda: host.json("status")["gpus"][0]["price"] == price)

    with running(host, 'follow_percent = 90\nmin_price = "1.20"', '[outside]\nsources = ["feed.csv"]'):
        price_becomes(2_700_000)
        assert buyer.json("run", "true")["attempts"][0]["price"] == 2_700_000
        for dollars, price in (("1.00", 1_200_000), ("0.10", 2_000_000)):
            feed.write_text(f"gpu,price\nh100,{dollars}")
            price_becomes(price)
    feed.write_text("gpu,price\nh100,3.00")
    os.utime(feed, (0, time.time() - 2 * 86_400))
    (host.home / "outside-prices.json").unlink()
    with running(host):
        eventually((host.home / "outside-prices.json").exists)
        time.sleep(2.5)
        assert buyer.json("run", "true")["attempts"][0]["price"] == 2_000_000
    assert "price from 2.00 to 2.70; going price 3.00, floor 1.20" in (host.home / "log").read_text()


def test_idle_gpus_are_sublet_come_back_for_a_buyer_and_are_never_in_both_markets(system, tmp_path):
    _, buyer, host = system
    (other := tmp_path / "other").mkdir()
    start = ["sh", "-c", f"touch {other}/starting; sleep 2; touch {other}/gpu-$MESH_GPU"]
    stop = ["sh", "-c", f"test ! -e {other}/broken && rm -f {other}/gpu-{{gpu}}"]
    sublet = tomli_w.dumps(
        {"sublet": {"start": start, "stop": stop, "earns": "1", "idle": "1s", "term": "4s"}}
    )
    look = "sh", "-c", f"ls {other} | grep -c gpu-$CUDA_VISIBLE_DEVICES; true"
    with running(host, sections=sublet) as provider:
        eventually((other / "starting").exists)
        provider.kill()  # while the start commands are still at work
    with running(host):
        assert buyer.ctl("run", *look).stdout == b"0\n"
        eventually(lambda: len(list(other.glob("gpu-*"))) == 2)
        assert "is sublet" in " ".join(host.json("status")["advice"])
        assert buyer.ctl("run", *look).stdout == b"0\n"
        assert len(list(other.glob("gpu-*"))) == 1
        (other / "broken").touch()
        job = buyer.detach("--gpu", "h100:2", "true")
        eventually(lambda: "the stop command failed" in (host.home / "log").read_text())
        assert buyer.json("cancel", job)["attempts"] == []
    assert "back: a buyer would pay more; 2.00 here, 1.00 there" in (host.home / "log").read_text()


def test_fallback_is_refused_where_it_could_not_do_as_asked(shared):
    for words, cause in {
        (): "needs a limit",
        ("--budget", "1", "--region", "eu"): "cannot go with --region",
        ("--budget", "1", "--gpu", "h100-sxm"): "cannot go with a GPU's form",
    }.items():
        assert cause in shared.ctl("run", "--fallback", *words, "true", code=2).stderr
