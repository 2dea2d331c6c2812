"""Server-sent events."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio
from fastapi.responses import StreamingResponse

from meshpeer.peer.concurrency import race


def event(name: str, data: object) -> bytes:
    """Encode one event. A string is taken to be JSON already."""
    text = data if isinstance(data, str) else json.dumps(data)
    return f"event: {name}\ndata: {text}\n\n".encode()


class EventStream(StreamingResponse):
    """A response that streams what `produce` sends, while the client listens and no faster than it reads."""

    def __init__(self, produce: Callable[[trio.MemorySendChannel[bytes]], Awaitable[None]]) -> None:
        send, receive = trio.open_memory_channel[bytes](0)
        self._produce = partial(produce, send)
        super().__init__(receive, media_type="text/event-stream")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await race(self._produce, partial(super().__call__, scope, receive, send))
