"""An HTTP proxy for a plain process in its own network namespace, which has no route to the outside."""

import socket
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

import h11
import trio

from meshpeer.peer.messaging.tunnel import BROKEN, bridge
from meshpeer.peer.runtimes.netns.namespace import NetworkNamespace

HEAD_BYTES = 65_536


async def listen(namespace: NetworkNamespace) -> tuple[trio.SocketListener, dict[str, str]]:
    """Listen in the job's namespace. Return the listener, and the variables that make it the job's proxy."""
    listener = await namespace.new_socket(socket.AF_INET)
    await listener.bind(("127.0.0.1", 0))
    listener.listen(1024)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    env = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,0.0.0.0,::1,198.18.0.0/24"}
    return trio.SocketListener(listener), env | {name.upper(): value for name, value in env.items()}


async def _read_request(job: trio.SocketStream) -> tuple[h11.Request, bytes]:
    """Read the head of a request. Also returns the bytes that have come after it."""
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=HEAD_BYTES)
    while (request := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await job.receive_some())
    if not isinstance(request, h11.Request):
        raise ValueError("the job hung up before it asked for anything")
    return request, parser.trailing_data[0]


def _for_server(request: h11.Request, url: SplitResult) -> bytes:
    """Rewrite a request's head for the server. It forbids a second request, which may be for another host."""
    path = url._replace(scheme="", netloc="").geturl() or "/"
    dropped = b"connection", b"proxy-connection"
    headers = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]
    lines = [b"%b %b HTTP/%b" % (request.method, path.encode(), request.http_version)]
    lines += [name + b": " + value for name, value in (*headers, (b"Connection", b"close"))]
    return b"\r\n".join(lines) + b"\r\n\r\n"


async def forward(job: trio.SocketStream) -> None:
    """Serve one connection from a job: a plain HTTP request, or a tunnel for HTTPS."""
    with suppress(*BROKEN, ValueError, h11.RemoteProtocolError):
        request, body = await _read_request(job)
        is_tunnel = request.method == b"CONNECT"
        url = urlsplit(("//" if is_tunnel else "") + request.target.decode())
        try:
            server = await trio.open_tcp_stream(url.hostname or "", url.port or 80)
        except OSError:
            await job.send_all(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
            return
        async with server:
            if is_tunnel:
                await job.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                await server.send_all(_for_server(request, url))
            await server.send_all(body)
            await bridge(job, server)
