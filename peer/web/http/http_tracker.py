"""Watching the bytes of a connection, to tell where each HTTP request and its response end.

Nothing is rewritten. Anything that is not plain HTTP/1.1, such as a WebSocket, makes the connection opaque.
"""

import re
from contextlib import suppress
from typing import Literal

import h11

HEAD_BYTES = 2**20
_HTTP = re.compile(rb"[!-~]+ [/*]|[!#-'*+.0-9A-Z^-z|~-]{1000}")  # a page can choose any method, of any length
LOCAL = re.compile(rb"(https?://)?(([\w-]+\.)*localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


class ForbiddenOrigin(Exception):
    """A request that may come from a foreign page. Any page in the user's browser can reach loopback."""


class HttpTracker:
    def __init__(self) -> None:
        self.state: Literal["idle", "head", "busy", "opaque"] = "idle"
        self._held = b""

    def from_client(self, data: bytes) -> bytes:
        """Take the client's bytes, and return those to forward. None go on until the head is checked."""
        if self.state == "idle":
            self.state = "head" if _HTTP.match(data) else "opaque"
            self._request = h11.Connection(h11.SERVER, HEAD_BYTES)
            self._response = h11.Connection(h11.CLIENT, HEAD_BYTES)
        self._held += data
        try:
            if self.state != "opaque":
                self._read_request(data)
        except h11.ProtocolError as error:
            if self.state == "head":
                raise ForbiddenOrigin(f"That is not a sound request: {error}.") from None
            self.state = "opaque"
        if self.state == "head":
            return b""
        onward = self._held
        self._held = b""
        return onward

    def _read_request(self, data: bytes) -> None:
        self._request.receive_data(data)
        while isinstance(event := self._request.next_event(), h11.Event):
            if isinstance(event, h11.Request):
                origins = (value for name, value in event.headers if name in (b"host", b"origin"))
                if not all(map(LOCAL.fullmatch, origins)):
                    raise ForbiddenOrigin(
                        "This service answers only requests for localhost, from this machine's own pages."
                    )
                self.state = "busy"
                self._response.send(h11.Request(method=event.method, target="/", headers=[("host", "")]))
                self._response.send(h11.EndOfMessage())
        if event is h11.PAUSED:
            self.state = "opaque"

    def from_server(self, data: bytes) -> None:
        if self.state == "busy":
            with suppress(h11.ProtocolError):
                self._response.receive_data(data)
                while isinstance(event := self._response.next_event(), h11.Event):
                    pass
                if self._response.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                    return
                both_done = self._request.their_state is h11.DONE and self._response.their_state is h11.DONE
                if event is h11.NEED_DATA and both_done:
                    self.state = "idle"
                    return
        if self.state != "head":
            self.state = "opaque"
