"""The transfers that a remote agent's client needs run on its own machine. It prints one JSON value."""

import json
import os
import select
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import compress
from pathlib import Path

from meshpeer.peer.folders.layout import Delivery
from meshpeer.peer.transfer import store
from meshpeer.peer.transfer.deliver import deliver
from meshpeer.peer.transfer.scan import Scan
from meshpeer.peer.transfer.store_writer import StoreWriter
from meshpeer.peer.transfer.sweep_folder import set_aside
from meshpeer.peer.transfer.upload_rules import UploadRules
from meshpeer.peer.web.http.local_port import is_ours, listen_near
from meshpeer.protocol import limits
from meshpeer.protocol.codec import pack
from meshpeer.protocol.errors import MeshError, NotFound
from meshpeer.protocol.manifest import unpack_manifest
from meshpeer.sdk.client import AgentLost
from meshpeer.sdk.home import Home
from meshpeer.sdk.jobs import Json
from meshpeer.sdk.remote import RemoteClient

REQUEST_BYTES = 8 * limits.MIB
RETRY_S, GIVE_UP_S, RELAY_IDLE_S = 5, 86_400, 8 * 3600


def upload(client: RemoteClient, job: str, folder: str, out: str) -> Json:
    root = Path(folder)
    manifest = Scan(root, UploadRules(root, Home().path, Path(out) if out else None), {}).manifest()
    want = client.call("PUT", path := f"/v1/uploads/{job}", pack(manifest))
    wanted = list(compress(manifest.contents, bytes.fromhex(want["wanted"])))
    skipped, pending = want["held"], bytearray()
    for data in store.read_contents(root, None, wanted):
        pending += data[skipped:]
        skipped = max(skipped - len(data), 0)
        if len(pending) >= REQUEST_BYTES:
            client.call("POST", path, bytes(pending))
            pending.clear()
    if pending:
        client.call("POST", path, bytes(pending))
    return {}


def download(client: RemoteClient, job: str, out: str, what: str) -> Json:
    os.makedirs(out, exist_ok=True)
    query = f"checkpoint={what == 'checkpoint'}&workdir={what == 'workdir'}"
    with (
        client.open("GET", f"/v1/jobs/{job}/outputs?{query}") as response,
        client.reading(),
        tempfile.TemporaryDirectory(prefix=".meshpeer-", dir=out) as scratch,
    ):
        packed = response.read(min(int.from_bytes(response.read(4)), limits.GIB))
        manifest = unpack_manifest(packed, len(packed))  # a sweep's may be over a peer's limit
        left = sum(entry.size for entry in manifest.contents)
        with closing(StoreWriter(Path(scratch), manifest.contents, durable=False)) as writer:
            while left:
                if not (data := response.read(min(left, limits.CHUNK_BYTES))):
                    raise AgentLost("The outputs were cut short. Fetch them again.")
                writer.write(data)
                left -= len(data)
        if what == "sweep":
            paths = {os.fsdecode(entry.path) for entry in manifest.entries}
            mixed = {  # with files of another run
                path.parts[0]
                for path in (each.relative_to(out) for each in Path(out).glob("[0-9]*/**/*"))
                if str(path) not in paths
            }
            set_aside(Path(out), paths - mixed, job, Home().path)
        advised = json.loads(response.getheader("delivery", ""))  # which may not choose a path here
        delivery = Delivery(job, bool(advised["replace"]), bool(advised["is_sweep"]))
        moved = deliver(Path(scratch), manifest, Path(out), delivery, Home().path)
    return {
        "out": out,
        "files": len(manifest.files),
        "bytes": manifest.size,
        "left_out": manifest.left_out,
        "displaced": moved,
    }


def _tunnel(client: RemoteClient, job: str, caller: socket.socket) -> None:
    def outwards(path: str) -> None:
        with suppress(OSError, MeshError):
            while client.call("POST", path, data := caller.recv(limits.CHUNK_BYTES)) or data:
                pass

    with client.open("POST", f"/v1/jobs/{job}/tunnel") as response, client.reading():
        threading.Thread(
            target=outwards, args=[f"/v1/sessions/{response.getheader('session')}"], daemon=True
        ).start()
        try:
            response.read(1)
            while data := response.read1(limits.CHUNK_BYTES):
                caller.sendall(data)
        finally:
            caller.shutdown(socket.SHUT_RDWR)


def _until_ended(client: RemoteClient, job: str) -> None:
    heard_at = time.monotonic()
    while time.monotonic() - heard_at < GIVE_UP_S:
        try:
            if client.call("GET", f"/v1/jobs/{job}?wait_s=600")["ended_ms"]:
                return
            heard_at = time.monotonic()
        except NotFound:
            return
        except MeshError:
            time.sleep(RETRY_S)


def _leave_a_listener(
    client: RemoteClient,
    name: str,
    ports: Callable[[int | None], socket.socket],
    converse: Callable[[socket.socket], None],
    last: Callable[[], None],
) -> Json:
    """A process stays behind, and serves the URL until `last` returns."""
    home = Home()
    note = home.path / f"forward-{name}.lock"
    while (lock := home.lock(note.stem)) is None:  # another is starting
        if url := client.forwarded(name):
            return {"url": url}
        time.sleep(0.05)
    listener = ports(int(note.read_text()[10:].rpartition(":")[2] or 0))
    os.pwrite(lock, (url := f"http://127.0.0.1:{listener.getsockname()[1]}").encode(), 10)
    client.close()
    if os.fork():
        return {"url": url}
    os.setsid()
    os.pwrite(lock, f"{os.getpid():<10}".encode(), 0)
    for fd in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)

    def serve(caller: socket.socket) -> None:
        with caller, suppress(OSError, MeshError):
            if is_ours(caller.getpeername(), caller.getsockname()):
                caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                converse(caller)

    def accept() -> None:
        while True:
            with suppress(OSError):
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    last()
    note.unlink(missing_ok=True)
    os._exit(0)


def forward(client: RemoteClient, job: str) -> Json:
    port = int(client.call("GET", f"/v1/jobs/{job}")["url"].rpartition(":")[2])
    return _leave_a_listener(
        client,
        job,
        lambda before: listen_near(port, before or port),
        partial(_tunnel, client, job),
        partial(_until_ended, client, job),
    )


def relay(client: RemoteClient, name: str) -> Json:
    """The agent's own port, for a browser. It ends when no page has used it for a while."""
    used_at = time.monotonic()

    def converse(caller: socket.socket) -> None:
        nonlocal used_at
        with client.open_socket() as agent:
            while True:  # in one thread, since a TLS socket cannot be read and written at once
                for source in select.select([caller, agent], [], [])[0]:
                    if not (data := source.recv(limits.CHUNK_BYTES)):
                        return
                    (agent if source is caller else caller).sendall(data)
                    used_at = time.monotonic()

    def until_unused() -> None:
        while time.monotonic() - used_at < RELAY_IDLE_S and Home().path.exists():
            time.sleep(RETRY_S)

    # Apart from services' ports, whose pages are strangers' and could read what this one's page stored.
    return _leave_a_listener(
        client, name, lambda before: socket.create_server(("127.0.0.1", 0)), converse, until_unused
    )


OPERATIONS: dict[str, Callable[..., Json]] = {
    "upload": upload,
    "download": download,
    "forward": forward,
    "relay": relay,
}


def main() -> None:
    operation, *details = sys.argv[1:]
    try:
        client = RemoteClient(Home(), os.environ["MESHPEER_AGENT"])
        answer = OPERATIONS[operation](client, *details)
    except MeshError as error:
        answer = {"error": str(error)}
    except OSError as error:
        answer = {"error": f"Cannot use {error.filename or 'a file'}: {error.strerror}."}
    except KeyboardInterrupt:
        return
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
