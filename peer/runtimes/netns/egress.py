"""The way out for a plain process in a namespace of its own, which has no route: an HTTP proxy."""

import re
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import trio

from meshpeer.peer.messaging.tunnel import BROKEN, bridge
from meshpeer.peer.runtimes.netns.namespace import NetworkNamespace

HEAD_BYTES = 65_536


async def listen(enclosure: NetworkNamespace) -> tuple[trio.SocketListener, dict[str, str]]:
    """Also returns the variables that send a job's requests to it."""
    listener = await enclosure.new_socket(socket.AF_INET)
    await listener.bind(("127.0.0.1", 0))
    listener.listen(1024)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    env = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,0.0.0.0,::1,198.18.0.0/24"}
    return trio.SocketListener(listener), env | {name.upper(): value for name, value in env.items()}


async def forward(job: trio.SocketStream) -> None:
    with suppress(*BROKEN, ValueError):
        heard = b""
        while b"\r\n\r\n" not in heard and len(heard) < HEAD_BYTES and (data := await job.receive_some()):
            heard += data
        head, body = heard.split(b"\r\n\r\n", 1)
        method, target, rest = head.split(b" ", 2)
        url = urlsplit(("//" if method == b"CONNECT" else "") + target.decode())
        try:
            far = await trio.open_tcp_stream(url.hostname or "", url.port or 80)
        except OSError:
            return await job.send_all(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
        async with far:
            if method == b"CONNECT":
                await job.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            else:  # one request alone, since the next may be for another server
                path = url._replace(scheme="", netloc="").geturl().encode() or b"/"
                rest = re.sub(rb"(?i)\r\n(proxy-)?connection:[^\r]*", b"", rest)
                body = b"%s %s %s\r\nConnection: close\r\n\r\n%s" % (method, path, rest, body)
            await far.send_all(body)
            await bridge(job, far)
    return None
