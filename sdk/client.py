"""HTTP to a node's Unix socket, on connections that are kept open."""

import json
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

from meshpeer.protocol.errors import InputError, MeshError, NotFound

_ERRORS = {404: NotFound, 413: InputError, 422: InputError}


class NotRunning(MeshError):
    pass


class AgentLost(MeshError):
    """The agent stopped in the middle of a call. Its next start takes its jobs up again."""

    def __init__(self) -> None:
        super().__init__("The node stopped. Run `meshctl ps` within 5 minutes, and its jobs go on.")


class Client:
    """Safe to share between threads."""

    def __init__(self, path: Path, start: Callable[[], None] | None = None) -> None:
        self._path = path
        self._start = start
        self._idle: list[HTTPConnection] = []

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
            with reading():
                # What is not JSON goes as a list, which the node then refuses by name.
                data = (
                    None if body is None else json.dumps(body, default=lambda value: [repr(value)]).encode()
                )
                connection.request(method, path, data, {"Content-Type": "application/json"})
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
        with self.open(method, path, body) as response, reading():
            return json.loads(response.read())

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (ConnectionError, HTTPException):
        raise AgentLost from None


def _error(response: HTTPResponse) -> MeshError:
    try:
        return _ERRORS.get(response.status, MeshError)(json.loads(response.read())["error"])
    except (ValueError, KeyError):
        return MeshError(f"The node failed with HTTP status {response.status}. Its log says why.")
