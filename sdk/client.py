"""HTTP to a node's Unix socket, on connections that are kept open."""

import json
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, Protocol

from meshpeer.protocol.errors import Forbidden, InputError, MeshError, NotFound

BODY_BYTES = 64 * 2**20
_ERRORS = {401: Forbidden, 403: Forbidden, 404: NotFound, 413: InputError, 422: InputError}


class NotRunning(MeshError):
    pass


class AgentLost(MeshError):
    """The agent stopped in the middle of a call. Its next start takes its jobs up again."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(
            message or "The agent stopped. Run `meshctl ps` within 5 minutes, and its jobs go on."
        )


class Remote(Protocol):
    """What more a client must do when its agent is on another machine. `remote.py` explains each method."""

    @property
    def address(self) -> str: ...
    def run_transfer(self, *operation: str) -> Any: ...
    def upload_folder(self, body: dict[str, Any], *, quote: bool = False) -> None: ...
    def dashboard_url(self) -> str: ...
    def expects(self, job: str) -> bool: ...
    def deliver_outputs(self, status: dict[str, Any]) -> list[str]: ...
    def localize(self, status: dict[str, Any]) -> dict[str, Any]: ...


class Client:
    """Safe to share between threads."""

    remote: Remote | None = None

    def __init__(self, path: Path, start: Callable[[], None] | None = None) -> None:
        self._path = path
        self._start = start
        self._idle: list[HTTPConnection] = []
        self._headers = {"Content-Type": "application/json"}

    def _connect(self) -> HTTPConnection:
        connection = HTTPConnection("meshpeer")
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.connect(str(self._path))
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            raise NotRunning(f"Nothing is listening on {self._path}.") from None
        return connection

    def _take(self) -> HTTPConnection:
        try:
            while True:
                connection = self._idle.pop()
                hung_up = select.poll()
                hung_up.register(connection.sock, select.POLLIN)
                if not hung_up.poll(0):
                    return connection
                connection.close()
        except IndexError:
            pass
        try:
            return self._connect()
        except NotRunning:
            if self._start is None:
                raise
        self._start()
        return self._connect()

    @contextmanager
    def open(self, method: str, path: str, body: object = None) -> Iterator[HTTPResponse]:
        connection, reusable = self._take(), False
        try:
            with self.reading():
                connection.request(method, path, _encode(body), self._headers)
                response = connection.getresponse()
                if response.status >= 400:
                    raise _error(response)
            yield response
            reusable = response.isclosed() and connection.sock is not None
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()

    def call(self, method: str, path: str, body: object = None) -> Any:
        with self.open(method, path, body) as response, self.reading():
            return json.loads(response.read())

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionError, HTTPException):
            raise AgentLost from None

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _encode(body: object) -> bytes | None:
    if body is None or isinstance(body, bytes):
        return body
    # What is not JSON goes as a list, which the node then refuses by name.
    data = json.dumps(body, default=lambda value: [repr(value)]).encode()
    if len(data) > BODY_BYTES:
        raise InputError("The request is over 64 MiB. Send the data in files.")
    return data


def _error(response: HTTPResponse) -> MeshError:
    try:
        return _ERRORS.get(response.status, MeshError)(json.loads(response.read())["error"])
    except (ValueError, KeyError):
        return MeshError(f"The node failed with HTTP status {response.status}. Its log says why.")
