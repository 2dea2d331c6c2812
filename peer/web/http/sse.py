"""Server-sent events."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio
from fastapi.responses import StreamingResponse

from meshpeer.peer.concurrency import race


def event(name: str, data: object) -> bytes:
    """Text is taken to be JSON already."""
    return f"event: {name}\ndata: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()


class EventStream(StreamingResponse):
    """`produce` runs for as long as the client listens, and no faster than it reads."""

    def __init__(self, produce: Callable[[trio.MemorySendChannel[bytes]], Awaitable[None]]) -> None:
        send, receive = trio.open_memory_channel[bytes](0)
        self._produce = partial(produce, send)
        super().__init__(receive, media_type="text/event-stream")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await race(self._produce, partial(super().__call__, scope, receive, send))
