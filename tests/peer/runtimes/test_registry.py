"""Reading an image's configuration, from a server that asks for tokens and redirects as Docker Hub does."""

import json
import platform
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from meshpeer.peer.config.settings import DockerSettings
from meshpeer.peer.interfaces.runtime import ImageConfig, UnsuitableImage
from meshpeer.peer.runtimes.registry import read_image_config
from meshpeer.protocol.architectures import architecture
from meshpeer.protocol.images import parse_image

OURS = {"os": "linux", "architecture": architecture(platform.machine()), "variant": "v8"}
PLATFORMS = {"sha256:00": {"os": "unknown", "architecture": "unknown"}, "sha256:01": OURS}
DOCUMENTS = {
    "manifests/1": {"manifests": [{"digest": key, "platform": each} for key, each in PLATFORMS.items()]},
    "manifests/sha256:01": {"config": {"digest": "sha256:02"}},
    "manifests/other-cpu": {"manifests": [{"digest": "sha256:00"}]},
    "manifests/damaged": {"config": {"digest": "../../token"}},
}


class Registry(BaseHTTPRequestHandler):
    timeout = 0.2  # a TLS handshake has no line's end to wait for

    def do_GET(self):
        port, login = self.server.server_port, self.headers["authorization"]
        path = self.path.removeprefix("/v2/own/tool/")
        if path == "/token?service=test&scope=repository%3Aown%2Ftool%3Apull":
            self.answer(200 if login == "Basic bWU6aHVzaA==" else 401, {"token": "granted"})
        elif path == "/storage":
            self.answer(400 if login else 200, {"config": {"Entrypoint": ["serve"], "Cmd": None}})
        elif login != "Bearer granted":
            challenge = f'Bearer realm="http://127.0.0.1:{port}/token",service="test",scope="a:b:pull,push"'
            self.answer(401, {}, **{"www-authenticate": challenge})
        elif path == "blobs/sha256:02":
            self.answer(307, {}, location=f"http://localhost:{port}/storage")
        else:
            self.answer(200, DOCUMENTS[path])

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


async def read(registry, tag, login="me:hush", is_listed=True):
    settings = DockerSettings(private_registries=[registry] if is_listed else [])
    return await read_image_config(parse_image(f"{registry}/own/tool:{tag}"), login, settings)


async def test_it_gets_a_token_picks_our_platform_and_keeps_the_token_from_the_storage(registry):
    assert await read(registry, "1") == ImageConfig(["serve"], (), "/")


@pytest.mark.parametrize(
    ("tag", "options", "said"),
    [
        ("1", {"login": "me:wrong"}, "the answer was 401"),
        ("1", {"is_listed": False}, "private address"),
        ("other-cpu", {}, "no manifest for"),
        ("damaged", {}, "validation error"),
    ],
)
async def test_another_host_may_try_what_it_cannot_read(registry, tag, options, said):
    with pytest.raises(UnsuitableImage, match=said):
        await read(registry, tag, **options)
