"""The HTTP server's own conduct."""

import pytest
import trio
from fastapi import FastAPI
from fastapi.responses import FileResponse, Response

from meshpeer.peer.web.http.server import Public, serve
from meshpeer.simulations.devnet import free_ports


@pytest.mark.parametrize("answer", [Response("text"), FileResponse(__file__)])
async def test_an_idle_connection_is_closed_after_any_answer(nursery, monkeypatch, answer):
    monkeypatch.setattr("meshpeer.protocol.limits.REPLY_S", 0.5)
    app, (port,) = FastAPI(), free_ports(1)
    app.get("/")(lambda: answer)
    await nursery.start(serve, app, Public("127.0.0.1", port, None, None))
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        await stream.send_all(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
        with trio.fail_after(20):
            assert b"".join([data async for data in stream]).startswith(b"HTTP/1.1 200")
