"""deploy/monitoring, on a real Prometheus."""

import json
import math
import re
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import requests
import yaml
from support import Host, eventually, missing

from meshpeer.sdk import Mesh
from meshpeer.simulations.devnet import free_ports

DEPLOY = Path(__file__).parents[3] / "deploy/monitoring"
QUERIES = [
    target["expr"]
    for path in sorted(DEPLOY.glob("grafana/dashboards/*.json"))
    for panel in json.loads(path.read_text())["panels"]
    for target in panel["targets"]
]


@pytest.fixture
def folder(tmp_path):
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        missing("prometheus is not on PATH")
    return shutil.copytree(DEPLOY, tmp_path / "monitoring")


def test_the_rules_are_sound_and_fire(folder):
    (folder / "token").write_text("any")
    subprocess.run(["promtool", "check", "config", "prometheus.yml"], cwd=folder, check=True)
    shutil.copy(Path(__file__).with_name("alerts_test.yml"), folder)
    subprocess.run(["promtool", "test", "rules", "alerts_test.yml"], cwd=folder, check=True)


def test_compose_mounts_what_is_there():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    mounted = {volume.partition(":")[0] for service in services for volume in service["volumes"]}
    assert {path for path in mounted if path.startswith(".") and not (DEPLOY / path).exists()} <= {"./token"}


def test_every_panel_has_data_and_a_new_host_is_scraped_with_no_edit(buyer, folder, tmp_path):
    with buyer.devnet("--peers", "2", "--gpus", "h100:2,a100:1") as net, Mesh(buyer.home) as mesh:
        made, (port, listen) = mesh.create_token("prometheus", metrics=True), free_ports(2)
        (folder / "token").write_text(made["secret"] + "\n")
        config = (folder / "prometheus.yml").read_text()
        (folder / "prometheus.yml").write_text(
            config.replace("http://127.0.0.1:4803", made["url"])
            .replace("127.0.0.1:4803", made["url"][7:])
            .replace("15s", "1s")
        )
        assert (
            requests.get(
                f"{made['url']}/v1/jobs", headers={"Authorization": f"Bearer {made['secret']}"}
            ).status_code
            == 403
        )

        def values(query):
            for name, value in {
                "$__rate_interval": "1m",
                "$__range": "1m",
                "$host": net["peers"][0]["id"][-8:],
            }.items():
                query = query.replace(name, value)
            with suppress(requests.ConnectionError, requests.JSONDecodeError):
                found = requests.get(f"http://127.0.0.1:{port}/api/v1/query", {"query": query}).json()
                return [
                    number
                    for each in found["data"]["result"]
                    if not math.isnan(number := float(each["value"][1]))
                ]

        newcomer, operator = Host(tmp_path / "newcomer"), ["--operator", buyer.json("hosts", "--key")["key"]]
        selling = ["--simulate", "t4:4", "--runtime", "process", "--price", "1", "--payout", "0x" + "77" * 20]
        newcomer.ctl(
            "init",
            buyer.hosts[0].json("status")["invitation"],
            "--rpc",
            net["rpc_url"],
            *selling,
            *operator,
            "--listen",
            f"/ip4/127.0.0.1/tcp/{listen}",
        )
        with ExitStack() as stack:
            stack.callback(
                stack.enter_context(
                    subprocess.Popen(
                        [
                            "prometheus",
                            "--config.file=prometheus.yml",
                            "--storage.tsdb.path=data",
                            f"--web.listen-address=127.0.0.1:{port}",
                        ],
                        cwd=folder,
                    )
                ).kill
            )
            eventually(lambda: values("sum(meshpeer_gpus)") == [3] and values("meshpeer_jobs"), 60)
            stack.callback((host := stack.enter_context(newcomer.spawn("run", "--log-format", "json"))).kill)
            assert json.loads(host.stderr.readline()).keys() == {"time", "level", "logger", "message"}
            stack.enter_context(mesh.submit(["sh", "-c", "echo step 1/2; sleep 99"]))
            eventually(lambda: values("sum(meshpeer_gpus)") == [7], 60)
            with suppress(AssertionError):
                eventually(lambda: all(map(values, QUERIES)))
            assert ([query for query in QUERIES if not values(query)], len(QUERIES) > 40) == ([], True)
            assert (values("meshpeer_jobs_progress_ratio"), values('meshpeer_jobs{state="running"}')) == (
                [0.5],
                [1],
            )
            for name in set(re.findall(r"meshpeer_\w+", (folder / "alerts.yml").read_text())):
                assert values(name), name
        for path in ("/metrics", f"/v1/hosts/{net['peers'][0]['id']}/metrics"):
            text = requests.get(
                made["url"] + path, headers={"Authorization": f"Bearer {made['secret']}"}
            ).content
            subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
