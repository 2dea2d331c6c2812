"""Serving an ASGI app on a private Unix socket or a port."""

import logging
import math
import os
import socket
import ssl
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import trio
from hypercorn.config import Config
from hypercorn.trio import run as hypercorn_run
from hypercorn.trio import serve as run_hypercorn
from hypercorn.trio.tcp_server import TCPServer

from meshpeer.peer.concurrency import race
from meshpeer.peer.web.http.failures import failure
from meshpeer.protocol import limits
from meshpeer.protocol.addresses import plain_ip, source_of
from meshpeer.protocol.errors import MeshError

log = logging.getLogger(__name__)

BODY_BYTES = 64 * limits.MIB
PUBLIC_BODY_BYTES, PUBLIC_REQUESTS, PUBLIC_REQUESTS_OF_CLIENT = 2 * limits.MIB, 256, 64
MESSAGE_BYTES = 256 * limits.KIB
CONNECTIONS, CONNECTIONS_OF_SOURCE = 4096, 512


class Public(NamedTuple):
    """A port for strangers."""

    address: str
    port: int
    tls_cert: str | None
    tls_key: str | None

    def check_tls(self) -> None:
        try:
            if self.tls_cert:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key, "")
        except OSError as error:
            why = (
                "they are not a certificate and its unencrypted key, in PEM"
                if isinstance(error, ssl.SSLError)
                else error.strerror
            )
            raise MeshError(
                f"Cannot use tls_cert {self.tls_cert} and tls_key {self.tls_key}: {why}."
            ) from None

    @property
    def url(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{'https' if self.tls_cert else 'http'}://{host}:{self.port}"


class Guarded(NamedTuple):
    """A port for an app that asks for a token."""

    address: str
    port: int
    pem: str | None = None  # a certificate and its key, for TLS


Where = Path | int | Public | Guarded


def _bounded(app: Any, body_bytes: int) -> Any:
    async def bounded(scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope.get("headers", ()))
        if int(headers.get(b"content-length", 0)) > body_bytes or b"transfer-encoding" in headers:
            error = f"A request must state its length, of at most {body_bytes // limits.MIB} MiB."
            return await failure(413, error)(scope, receive, send)

        async def send_whole(message: Any) -> None:
            # Starlette cancels a file's last send as it ends, before Hypercorn has started its idle timer.
            last = message["type"] == "http.response.body" and not message.get("more_body")
            with trio.CancelScope(shield=last):
                await send(message)

        await app(scope, receive, send_whole)
        return None

    return bounded


def _rate_limited(app: Any) -> Any:
    busy: list[str] = []

    async def rate_limited(scope: Any, receive: Any, send: Any) -> Any:
        if scope["type"] == "websocket":  # it lasts, and counts as a connection
            return await app(scope, receive, send)
        client = (scope.get("client") or [""])[0]
        if len(busy) >= PUBLIC_REQUESTS or busy.count(client) >= PUBLIC_REQUESTS_OF_CLIENT:
            return await failure(429, "Too many requests at once.")(scope, receive, send)
        whole = False

        async def promptly() -> Any:
            nonlocal whole
            with trio.move_on_at(math.inf if whole else deadline):
                message = await receive()
                whole = not message.get("more_body")
                return message
            return {"type": "http.disconnect"}

        deadline = trio.current_time() + limits.REPLY_S
        busy.append(client)
        try:
            await app(scope, promptly if scope["type"] == "http" else receive, send)
        finally:
            busy.remove(client)
        return None

    return rate_limited


def _listen(where: Where) -> socket.socket:
    try:
        if isinstance(where, int):
            return socket.create_server(("127.0.0.1", where))
        if isinstance(where, Public | Guarded):
            return socket.create_server(
                where[:2], family=socket.AF_INET6 if ":" in where.address else socket.AF_INET
            )
        where.unlink(missing_ok=True)  # we hold the home's lock, so it is stale
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(where))
        os.chmod(where, 0o600)  # nobody can connect before `listen`
        listener.listen()
    except OSError as error:
        place = f"{where.address}:{where.port}" if isinstance(where, tuple) else where
        raise MeshError(f"Cannot listen on {place}: {error.strerror}.") from None
    return listener


class _Conversation(TCPServer):
    """Hypercorn's, less three faults: a malformed request ends the server, a client that does not read
    holds up its stop, and one that has gone holds a descriptor until the keep-alive is over."""

    _hung_up = False
    _callers: ClassVar[Counter[str]] = Counter()

    async def run(self) -> None:
        raw = getattr(self.stream, "transport_stream", self.stream).socket

        async def close_when_stopped() -> None:
            try:
                await trio.sleep_forever()
            finally:
                raw.close()

        try:
            with self._counted(raw):
                await race(super().run, close_when_stopped)
        except Exception as error:
            log.debug("a connection failed: %r", error)

    @contextmanager
    def _counted(self, raw: trio.socket.SocketType) -> Iterator[None]:
        if raw.family == socket.AF_UNIX:
            yield
            return
        callers, source = self._callers, source_of(plain_ip(raw.getpeername()[0]))
        if callers.total() >= CONNECTIONS or callers[source] >= CONNECTIONS_OF_SOURCE:
            raise ConnectionRefusedError
        callers[source] += 1
        try:
            yield
        finally:
            callers -= Counter([source])

    async def _read_data(self) -> None:
        await super()._read_data()
        self._hung_up = True
        await self.idle_task.stop()

    async def _idle_timeout(self) -> None:
        if not self._hung_up:
            await super()._idle_timeout()


async def serve(app: Any, where: Where, task_status: trio.TaskStatus[None]) -> None:
    vars(hypercorn_run)["TCPServer"] = _Conversation
    config = Config()
    config.backlog = 1024
    config.keep_alive_max_requests = 2**62
    config.include_date_header = config.include_server_header = False
    config.errorlog = logging.getLogger("hypercorn")
    config.errorlog.setLevel(logging.WARNING)
    if isinstance(where, Public):
        app = _rate_limited(_bounded(app, PUBLIC_BODY_BYTES))
        config.certfile, config.keyfile, config.alpn_protocols = where.tls_cert, where.tls_key, ["http/1.1"]
        config.keep_alive_timeout, config.websocket_max_message_size = limits.REPLY_S, MESSAGE_BYTES
        where.check_tls()
    elif isinstance(where, Guarded):
        app, config.keep_alive_timeout = _bounded(app, BODY_BYTES), limits.REPLY_S
        config.certfile, config.keyfile, config.alpn_protocols = where.pem, where.pem, ["http/1.1"]
    else:
        app, config.keep_alive_timeout = _bounded(app, BODY_BYTES), 3600
    config.bind = [f"fd://{_listen(where).detach()}"]
    task_status.started()
    await run_hypercorn(app, config)
