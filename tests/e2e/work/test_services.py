"""Services on a devnet."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
from support import TINYLM, alive, eventually, need_torch
from web_server import web_server

from meshpeer.peer.web.http import local_port
from meshpeer.peer.web.http.http_tracker import ForbiddenOrigin, HttpTracker
from meshpeer.sdk import JobFailed, Mesh
from meshpeer.simulations.devnet import listening

SERVER = [sys.executable, str(Path(__file__).with_name("server.py")), "8123"]


def test_the_openai_client_streams_from_the_example(shared):
    need_torch()
    from openai import OpenAI

    job = shared.json("run", "--detach", "-f", TINYLM / "service.yaml")
    try:
        client = OpenAI(base_url=f"{job['url']}/v1", api_key="none", max_retries=0)  # before it is ready
        ask = {"model": "tinylm", "messages": [{"role": "user", "content": "def "}], "max_tokens": 50}
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**ask, stream=True)]
        assert [len(chunk.delta.content or "") for chunk in chunks] == [1] * 50 + [0]
        assert len(client.chat.completions.create(**ask).choices[0].message.content) == 50
        assert "(1 replica ready)" in shared.ctl("status", job["id"]).stdout.decode()
    finally:
        shared.ctl("cancel", job["id"])


def test_jupyter_runs_a_cell_that_itself_uses_the_sdk(shared, mesh):
    from websockets.sync.client import connect

    command = ["jupyter", "server", "--allow-root", "--port=8888", "--IdentityProvider.token=t"]
    cell = f"""from meshpeer.sdk import AsyncMesh, Mesh
home = {str(shared.home)!r}
print(Mesh(home).run(["echo", "a"]).stdout + (await AsyncMesh(home).run(["echo", "b"])).stdout, end="")"""
    with mesh.serve(command, port=8888) as job:
        kernel = requests.post(f"{job.url}/api/kernels?token=t", headers={"Origin": job.url}).json()["id"]
        with connect(f"ws{job.url[4:]}/api/kernels/{kernel}/channels?token=t", origin=job.url) as channel:
            header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "version": "5.3"}
            request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
            channel.send(json.dumps(request | {"content": {"code": cell, "silent": False}}))
            replies = (json.loads(channel.recv(60)) for _ in range(99))
            said = next(reply for reply in replies if reply["msg_type"] in ("stream", "error"))
    assert said["content"].get("text") == "a\nb\n", said


def test_it_waits_for_readiness_streams_and_carries_large_bodies(mesh):
    with mesh.submit(SERVER, port=8123, ready="/", env={"LOADING_S": "1"}) as job:
        url = job.url
        assert requests.get(url).status_code == 200
        with requests.get(f"{url}/events", stream=True) as events:
            lines = (line for line in events.iter_lines(1) if line)
            assert all(time.time() - float(next(lines)[6:]) < 0.19 for _ in range(4))
        assert requests.post(url, body := os.urandom(20_000_000)).content == body
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as raw:
            raw.sendall(b"GET / HTTP/1.0\r\n\r\n")
            raw.shutdown(socket.SHUT_WR)
            assert raw.makefile("rb").read().startswith(b"HTTP/1.1 200")
    assert job.url is None
    eventually(lambda: not listening(urlsplit(url).port))


def test_a_server_that_speaks_first_and_one_that_calls_out(mesh):
    with web_server({"/word": b"from outside"}, "127.0.0.2") as outside:
        script = f"""import socket, urllib.request as u
server = socket.create_server(("::1", 7000), family=socket.AF_INET6)
word = u.urlopen("{outside.url}/word").read()
while c := server.accept()[0]:
    try: c.sendall(word); c.sendall(c.recv(99).upper())
    except OSError: pass
    c.close()"""
        with (
            mesh.serve([sys.executable, "-c", script], port=7000) as job,
            socket.create_connection(("127.0.0.1", urlsplit(job.url).port), 20) as raw,
        ):
            assert raw.recv(99) == b"from outside"
            raw.sendall(b"ping\n")
            assert raw.recv(99) == b"PING\n"


def test_only_the_buyer_reaches_it(mesh):
    with mesh.serve(SERVER, port=8123) as job:
        port = urlsplit(url := job.url).port
        assert not listening(8123)
        for header in ({"Host": "evil.example"}, {"Origin": "https://evil.example"}, {"Origin": "null"}):
            assert requests.get(url, headers=header).status_code == 403
        get = ["busybox", "wget", "-qO-", f"http://127.0.0.1:{port}/"]
        users = [0, 65534] if os.geteuid() == 0 else []
        assert [subprocess.run(get, user=user, capture_output=True).returncode for user in users] == [0, 1][
            : len(users)
        ]


def test_both_ways_of_asking_who_calls_agree():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as caller,
    ):
        ends = caller.getsockname(), server.getsockname()
        assert (
            local_port._ask_kernel(*ends)
            == local_port._read_tables(*ends)
            == (os.geteuid(), os.fstat(caller.fileno()).st_ino)
        )
        caller.close()
        assert not local_port.is_ours(*ends)


def test_a_head_is_checked_whole_however_it_is_cut_and_for_each_request():
    seen = HttpTracker()
    assert seen.from_client(b"GET / HTTP/1.1\r\nHo") == b""
    assert seen.from_client(b"st: localhost\r\n\r\n") == b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
    seen.from_server(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na")
    assert seen.state == "busy"
    seen.from_server(b"b")
    assert (seen.state, seen.from_client(b"GET / HTTP/1.1\r\nHost: localhost.ev")) == ("idle", b"")
    with pytest.raises(ForbiddenOrigin):
        seen.from_client(b"il\r\n\r\n")
    with pytest.raises(ForbiddenOrigin):
        HttpTracker().from_client(b"patch / HTTP/1.1\r\nHost: evil\r\n\r\n")


def test_replicas_share_one_connections_requests_and_a_crashed_one_is_replaced(mesh):
    with mesh.serve(SERVER, port=8123, replicas=2) as job, requests.Session() as session:
        eventually(lambda: job.status()["ready"] == 2)
        first = {session.get(job.url).text for _ in range(6)}
        assert len(first) == len({attempt["provider"] for attempt in job.status()["attempts"]}) == 2
        with pytest.raises(requests.ConnectionError):
            session.get(f"{job.url}/crash")
        eventually(lambda: session.get(job.url).text not in first)
    assert (len(job.status()["attempts"]), job.status()["state"]) == (3, "cancelled")


def test_a_range_of_replicas_grows_with_the_load(mesh):
    with mesh.serve(SERVER, port=8123, replicas="1-3", concurrency=2) as job:
        seen, (host, port) = set(), urlsplit(job.url)[1].split(":")
        deadline = time.monotonic() + 40

        def call(_):
            with closing(HTTPConnection(host, int(port))) as connection:
                while len(seen) < 3 and time.monotonic() < deadline:
                    connection.request("GET", "/sleep/0.1")
                    seen.add(connection.getresponse().read())

        assert len(job.status()["attempts"]) == 1
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(call, range(12)))
        assert len(seen) == len(job.status()["attempts"]) == 3


def test_a_service_that_dies_before_it_is_ready_says_so(mesh):
    with pytest.raises(JobFailed, match="Exited with code 3"):
        mesh.serve(["sh", "-c", "exit 3"], port=8123, replicas=2)


def test_the_url_outlives_its_host_and_the_agent(buyer):
    with buyer.devnet("--peers", "2", "--gpus", "t4:1") as net, Mesh(buyer.home) as mesh:
        job = mesh.serve(SERVER, port=8123)
        first = requests.get(url := job.url).text
        os.kill(mesh.agent()["pid"], signal.SIGKILL)
        mesh.home.wait_for_exit("agent")
        eventually(lambda: not listening(urlsplit(url).port))
        time.sleep(0.2)  # its sockets close one by one
        assert (job.url, requests.get(url).text) == (url, first)
        os.kill(net["peers"][0]["pid"], signal.SIGKILL)
        eventually(lambda: not alive(int(first)))
        assert requests.get(url).text != first
        assert (job.url, len(job.status()["attempts"])) == (url, 2)
