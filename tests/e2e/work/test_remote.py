"""A laptop that drives the devnet's agent."""

import os
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import requests
from support import Buyer, eventually

from meshpeer.sdk import Forbidden, Mesh, MeshError
from meshpeer.simulations.devnet import free_ports, listening


@pytest.fixture
def laptop(shared, tmp_path):
    made, (port,) = Buyer(tmp_path / "laptop"), free_ports(1)
    made.port, made.token = (
        port,
        shared.json("agent", "share", "--listen", "127.0.0.1", "--port", port)["token"],
    )
    made.ctl("agent", "connect", input=f"{made.token}\n".encode())
    yield made
    shared.ctl("agent", "unshare")
    assert (listening(port), (made.home / "agent.sock").exists()) == (False, False)


def test_folders_are_the_laptops(laptop, shared, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "big").write_bytes(big := os.urandom(20_000_000))
    (code / ".env").write_text("KEY=1")
    ran = laptop.ctl(
        "run", "--dir", code, "--out", tmp_path / "a", "--", "sh", "-c", "ls -A; cp big $MESH_OUTPUT"
    )
    assert (ran.stdout, ".env (looks like a credential" in ran.stderr) == (b"big\n", True)
    assert ((tmp_path / "a/big").read_bytes() == big, os.listdir(tmp_path / "a")) == (True, ["big"])
    job = laptop.detach(
        "--out",
        tmp_path / "b",
        "--",
        "sh",
        "-c",
        "echo 1 >$MESH_OUTPUT/f; until test -e go; do sleep 0.1; done",
    )
    eventually(lambda: laptop.ctl("exec", job, "--", "sh", "-c", "ls $MESH_OUTPUT").stdout)
    assert laptop.json("fetch", job, "--out", tmp_path / "early")["files"] == 1
    shared.ctl("exec", job, "--", "sh", "-c", "(sleep 0.2; touch go) & sleep 9", code=137)
    laptop.ctl("wait", job)
    assert (tmp_path / "b/f").read_text() == "1\n"
    with Mesh(laptop.home) as mesh:
        for reused in (False, True):
            trials = mesh.map(["sh", "-c", "ls >$MESH_OUTPUT/{n}"], {"n": [1, 2]}, dir=code, out=code / "out")
            assert ((code / "out/0002-n=2/2").read_text(), trials.cost == 0 or not reused) == ("big\n", True)


def test_a_services_url_is_on_the_laptop(laptop, mesh):
    server = [sys.executable, str(Path(__file__).with_name("server.py")), "8123"]
    with Mesh(laptop.home) as remote, remote.serve(server, port=8123) as job:
        url = job.url
        assert url == laptop.json("status", job.id)["url"] != mesh.job(job.id).url
        assert requests.post(url, body := os.urandom(3_000_000)).content == body
        assert requests.get(url, headers={"Host": "evil.example"}).status_code == 403
    eventually(lambda: not listening(int(url.rpartition(":")[2])))


def test_it_needs_the_token_and_the_agents_own_certificate(laptop, shared, tmp_path):
    with pytest.raises(MeshError, match="no valid token"):
        Mesh(tmp_path, token=laptop.token.replace("//", "//0")).jobs()
    with pytest.raises(MeshError, match="is not this token's agent"):
        Mesh(tmp_path, token=laptop.token[:-64] + "0" * 64).jobs()
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{laptop.port}/v1/jobs")
    with Mesh(laptop.home) as mesh, pytest.raises(Forbidden, match="agent's own folders"):
        mesh._client.call("POST", "/v1/jobs", {"command": ["true"], "dir": "/etc"})
    for words in (["agent", "stop"], ["agent", "share"], ["devnet", "up"]):
        assert laptop.ctl(*words, code=2 if "devnet" in words else 1).stderr.count("\n") == 1
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    with tls.wrap_socket(socket.create_connection(("127.0.0.1", laptop.port))) as raw, suppress(OSError):
        raw.sendall(b"GET / HTTP/1.1\r\nHost: x\r\nUpgrade: h2c\r\nHTTP2-Settings: A\r\n\r\n")  # malformed
        raw.recv(99)
    laptop.ctl("ps")
    assert laptop.token[12:60] not in (shared.home / "share.json").read_text()
    shared.ctl("agent", "stop")
    assert "Cannot reach the agent" in laptop.ctl("ps", code=1).stderr
    shared.ctl("agent", "start")
    assert laptop.json("agent", "status")["id"] == shared.json("agent", "status")["id"]
