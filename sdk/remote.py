"""An agent on another machine. Folders and URLs are still this machine's: see `cli/remote_transfer.py`."""

import json
import os
import re
import socket
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any

from meshpeer.protocol.errors import InputError, MeshError
from meshpeer.sdk.client import AgentLost, Client
from meshpeer.sdk.home import Home

CONNECT_S = 10
_TOKEN = re.compile(r"meshagent://(\w+)@\[?([\w.:-]+?)\]?:(\d{1,5})/([0-9a-f]{64}|)", re.ASCII)


class RemoteClient(Client):
    def __init__(self, home: Home, token: str) -> None:
        if not (parts := _TOKEN.fullmatch(token := "".join(token.split()))):
            raise InputError(
                "That is not an agent's token. `meshctl agent share` prints one, as meshagent://..."
            )
        super().__init__(home.path)
        home.path.mkdir(0o700, parents=True, exist_ok=True)
        self.remote, self.token, self._home = self, token, home
        # Each job's `out` is kept here, so that the agent's machine never chooses where files are written.
        self._awaited = home.path / "awaited"
        self._host, self._port, self._fingerprint = parts[2], int(parts[3]), parts[4]
        if not (self._fingerprint or self._host == "127.0.0.1"):
            raise InputError("That token is cut short: it should end in 64 hex digits.")
        self.secret = parts[1]
        self._headers["Authorization"] = f"Bearer {parts[1]}"
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE  # the fingerprint is the check
        self._tls.minimum_version = ssl.TLSVersion.TLSv1_3

    @property
    def address(self) -> str:
        return f"{self._host}:{self._port}"

    def _connect(self) -> HTTPConnection:
        secure = partial(HTTPSConnection, context=self._tls) if self._fingerprint else HTTPConnection
        connection = secure(self._host, self._port, timeout=CONNECT_S)
        try:
            connection.connect()
        except (OSError, OverflowError) as error:
            cause = getattr(error, "strerror", None) or error
            raise MeshError(
                f"Cannot reach the agent at {self.address}: {cause}. Is it running there?"
            ) from None
        sock: Any = connection.sock
        if (
            self._fingerprint
            and sha256(sock.getpeercert(binary_form=True) or b"").hexdigest() != self._fingerprint
        ):
            connection.close()
            raise MeshError(f"What answers at {self.address} is not this token's agent.")
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a laptop's connections die in its sleep
        for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPALIVE", 30), ("TCP_KEEPINTVL", 5)):
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        connection.auto_open = 0  # or it would connect again with no check
        return connection

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionError, HTTPException, ssl.SSLError, TimeoutError):
            raise AgentLost(f"The link to the agent at {self.address} was lost. See `meshctl ps`.") from None

    def run_transfer(self, *operation: str) -> Any:
        """It needs the whole package, which this one does not import."""
        env = os.environ | {"MESHPEER_HOME": str(self._home.path), "MESHPEER_AGENT": self.token}
        command = [sys.executable, "-m", "meshpeer.cli.remote_transfer", *operation]
        said = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, cwd="/"
        ).stdout
        answer = json.loads(said or b'{"error": "The transfer process was stopped."}')
        if "error" in answer:
            raise MeshError(answer["error"])
        return answer

    def upload_folder(self, body: dict[str, Any], *, quote: bool = False) -> None:
        """Turn a submission's folders into an upload, and a note of where its outputs go."""
        folder, out = body.pop("dir", None), body.pop("out", None)
        if folder:
            self.run_transfer("upload", body["id"], folder, out or "")
            body["uploaded"] = True
        if out:
            body["collect_changes"] = True
        if out and not quote:
            os.makedirs(out, exist_ok=True)
            self._awaited.mkdir(0o700, parents=True, exist_ok=True)
            (self._awaited / body["id"]).write_bytes(os.fsencode(out))
        if out and "grid" in body:
            body["out_name"] = f"{socket.gethostname()}:{out}"

    def dashboard_url(self) -> str:
        """A browser cannot check the agent's certificate as we do, so a local proxy stands between."""
        if not self._fingerprint:
            return f"http://{self.address}/#token={self.secret}"
        name = f"dashboard{self._fingerprint[:8]}{self._port}"
        return f"{self.forwarded(name) or self.run_transfer('relay', name)['url']}/#token={self.secret}"

    def open_socket(self) -> socket.socket:
        sock: socket.socket = self._connect().sock
        return sock

    def expects(self, job: str) -> bool:
        return (self._awaited / job).exists()

    def deliver_outputs(self, status: dict[str, Any]) -> list[str]:
        """Bring the outputs of a job that has ended, if it was submitted here with a folder for them.

        Returns notes on files that had to go elsewhere in that folder.
        """
        note = self._awaited / str(status["id"]).replace("/", "")
        if status["ended_ms"] and note.is_file():
            what = "sweep" if status["kind"] == "sweep" else ""
            try:
                fetched = self.run_transfer("download", note.name, os.fsdecode(note.read_bytes()), what)
            except MeshError as error:
                raise MeshError(
                    f"{error} The outputs are safe: `meshctl fetch {status['id']} --out DIR`."
                ) from None
            note.unlink(missing_ok=True)
            return list(fetched["displaced"])
        return []

    def localize(self, status: dict[str, Any]) -> dict[str, Any]:
        if status["url"]:
            status["url"] = self.forwarded(status["id"]) or self.run_transfer("forward", status["id"])["url"]
        return status

    def forwarded(self, job: str) -> str | None:
        if not (job.isalnum() and self._home.holder(f"forward-{job}")):
            return None
        return (self._home.path / f"forward-{job}.lock").read_text()[10:] or None
