import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psutil
import pytest
from support import eventually

from meshpeer.sdk import InputError, JobFailed, Mesh, NotFound
from meshpeer.sdk.client import Client
from meshpeer.simulations.dev_chain import DevChain


@pytest.fixture
def mesh(shared):
    with Mesh(shared.home) as mesh:
        yield mesh


def test_run(mesh, tmp_path):
    (tmp_path / "job.py").write_text("import sys, time; time.sleep(0.1); print('h\\xe9'); sys.exit('no')")
    result = mesh.run(["python", "job.py"], gpu="h100:2", dir=tmp_path, budget=Decimal("1e1"), timeout=30)
    assert (result.exit_code, result.stdout, result.stderr, result.state) == (1, "h\xe9\n", "no\n", "failed")
    assert result.cost == 4_000_000 * result.status["attempts"][0]["billed_ms"] // 3_600_000 > 100


def test_submit_logs_wait_cancel_and_fetch(mesh, tmp_path):
    job = mesh.submit(["sh", "-c", "echo part >$MESH_OUTPUT/a; echo up; sleep 100"], gpu="80GB")
    assert next(item for item in job.stream() if item[0] == "stdout").data == b"up\n"
    assert (job.logs(), job.status()["state"]) == ("up\n", "running")
    with pytest.raises(TimeoutError):
        job.wait(0.05)
    assert (job.fetch(tmp_path / "early")["files"], (tmp_path / "early/a").read_text()) == (1, "part\n")
    assert job.cancel().state == job.wait().state == "cancelled"
    job.fetch(tmp_path)
    assert ((tmp_path / "a").read_text(), job.wait().stdout) == ("part\n", "up\n")


def test_a_long_output_is_whole(mesh):
    assert mesh.run(["head", "-c", "20000000", "/dev/zero"]).stdout_bytes == bytes(20_000_000)


def test_warm_jobs_from_many_threads_make_no_transaction(mesh, shared):
    mesh.run(["true"], gpu="a100")
    chain = DevChain(shared.net["rpc_url"])
    block = chain.call("eth_blockNumber")
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda n: mesh.run(["echo", str(n)], gpu="a100").stdout, range(40)))
    assert (outputs, chain.call("eth_blockNumber")) == ([f"{n}\n" for n in range(40)], block)


def test_errors(mesh):
    with pytest.raises(JobFailed, match="No host matches") as failed:
        mesh.run(["true"], gpu="b200")
    assert failed.value.result.exit_code is None
    with pytest.raises(NotFound):
        mesh.job("nope").status()
    for command, options, advice in [
        ("echo hi", {}, "list of arguments"),
        ([], {}, "command"),
        (["echo", 1, b"x"], {}, "command, item 2: must be text"),
        (["true"], {"env": ["A=1"]}, "env"),
        (["a\0"], {}, "NUL"),
        (["x" * 100_000] * 11, {}, "over 1 MiB"),
        (["true"], {"out": "/tmp/caf\udce9"}, "out"),
        (["true"], {"budget": 40}, "budget='40'"),
        (["true"], {"budgt": "40"}, "Did you mean budget"),
        (["true"], {"env": {"A": 1}}, "env.A"),
    ]:
        with pytest.raises(InputError, match=advice):
            mesh.submit(command, **options)


def test_the_api_describes_itself_and_refuses_bad_requests_without_echoing_them(mesh):
    client = Client(mesh.home.socket("agent"))
    assert {"/v1/jobs", "/v1/offers"} <= set(client.call("GET", "/v1/openapi.json")["paths"])
    for body, advice in [
        ({"command": ["true"], "budgt": 1}, "Did you mean budget"),
        ({"command": ["true"], "budget": "2.5"}, "budget"),
        ({"command": ["true"], "dir": "."}, "absolute"),
        ({"command": ["true"], "secrets": {"A": "hunter2\0"}}, "secrets.A"),
    ]:
        with pytest.raises(InputError, match=advice) as error:
            client.call("POST", "/v1/jobs", body)
        assert "hunter2" not in str(error.value)
    connection = client._take()
    connection.request("POST", "/v1/jobs", b"[" * 10**6, {"Content-Type": "application/json"})
    assert connection.getresponse().status == 400
    assert mesh.agent(start=False)


def test_the_sdk_imports_only_the_standard_library():
    script = "import sys; old = set(sys.modules); import meshpeer.sdk; print(*{*sys.modules} - old)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    loaded = {name.split(".")[0] for name in printed.split()}
    assert loaded - sys.stdlib_module_names == {"meshpeer"}


def test_a_client_that_has_gone_costs_the_agent_nothing(shared):
    agent = psutil.Process(shared.json("agent", "start")["pid"])
    before = agent.num_fds()
    for _ in range(50):
        with Mesh(shared.home) as mesh:
            mesh.agent()
    eventually(lambda: agent.num_fds() < before + 25)
