"""Two-way conversations with a running job, in plain HTTP: one long answer out, and short requests in."""

import json
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import trio
from fastapi import Body, FastAPI, Request
from fastapi.responses import Response, StreamingResponse

from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.buyer.job.field_types import ARGUMENTS, Argument
from meshpeer.peer.concurrency import race
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.messaging.tunnel import BROKEN, PIECE_BYTES, send_bytes
from meshpeer.peer.web.http.openapi import BYTES, OCTETS, TAKES_BYTES
from meshpeer.protocol.errors import MeshError, NotFound, PeerError
from meshpeer.protocol.log_frames import EVENT, STDERR, STDOUT, frame
from meshpeer.protocol.messages import Exited, Output, Terminal


class Session(NamedTuple):
    write: Callable[[bytes], Awaitable[None]]
    close: Callable[[], None]
    link: Link | None = None


class SessionResponse(StreamingResponse):
    def __init__(self, sessions: dict[str, Session], session: Session, output: AsyncIterator[bytes]) -> None:
        self._sessions = sessions
        self._name = secrets.token_hex(16)
        super().__init__(output, media_type=OCTETS, headers={"session": self._name})
        sessions[self._name] = session

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._sessions.pop(self._name).close()


async def _command_output(link: Link) -> AsyncIterator[bytes]:
    yield frame(EVENT, b'{"event":"started","message":null}')  # which also sends the answer's head
    try:
        while True:
            received: Output | Exited = await link.receive(Output, Exited, within_s=math.inf)
            if isinstance(received, Exited):
                break
            yield frame(STDOUT if received.stream == STDOUT else STDERR, received.data)
        end = {"event": "exited", "message": None, "code": received.code}
    except PeerError as error:
        end = {"event": "lost", "message": f"The host was lost: {error}."}
    yield frame(EVENT, json.dumps(end).encode())


async def _port_output(stream: trio.SocketStream) -> AsyncIterator[bytes]:
    yield b"+"
    with suppress(*BROKEN):
        while data := await stream.receive_some(PIECE_BYTES):
            yield bytes(data)


def session_routes(api: FastAPI, agent: Agent) -> None:
    sessions: dict[str, Session] = {}

    @api.post("/v1/jobs/{job}/exec", tags=["sessions"], **BYTES)
    async def run(
        job: str,
        request: Request,
        command: Annotated[list[Argument], Body(min_length=1, max_length=ARGUMENTS)],
        terminal: Annotated[Terminal | None, Body()] = None,
        node: Annotated[int | None, Body(ge=0)] = None,
    ) -> Response:
        """Run a command in a job.

        The response has frames as in a log, up to the event `exited`. Its `session` header names the session.
        """
        found = agent.find(job)
        links: list[Link] = []
        live = agent.live.get(found.id)
        if live is None:
            raise MeshError(f"Job {found.id} has ended, so there is nothing to run a command in.")

        async def start() -> None:
            links.append(await agent.live_access.exec(live, node, command, terminal))

        # Stop if the client disconnects. Otherwise its command would still run when a queued job starts.
        await race(start, request.receive)
        if not links:
            return Response(status_code=204)
        link = links[0]
        session = Session(partial(send_bytes, link), link.close, link)
        return SessionResponse(sessions, session, _command_output(link))

    @api.post("/v1/jobs/{job}/tunnel", tags=["sessions"], **BYTES)
    async def tunnel(job: str) -> Response:
        """Connect to a service. The response is `+`, followed by the bytes that the service sends."""
        found = agent.find(job)
        if found.ended_ms or not found.url:
            raise MeshError(f"Job {found.id} is not a running service.")
        stream = await trio.open_tcp_stream("127.0.0.1", urlsplit(found.url).port or 0)
        session = Session(
            lambda data: stream.send_all(data) if data else stream.send_eof(), stream.socket.close
        )
        return SessionResponse(sessions, session, _port_output(stream))

    def find(name: str) -> Session:
        if name not in sessions:
            raise NotFound("That session has ended.")
        return sessions[name]

    @api.post("/v1/sessions/{session}", tags=["sessions"], **TAKES_BYTES)
    async def write(session: str, request: Request) -> None:
        """Send the body to the session as input. An empty body ends the input."""
        data = await request.body()
        found = find(session)
        try:
            for at in range(0, len(data) or 1, PIECE_BYTES):
                await found.write(data[at : at + PIECE_BYTES])
        except (*BROKEN, trio.BusyResourceError):
            raise NotFound("That session has ended.") from None

    @api.post("/v1/sessions/{session}/terminal", tags=["sessions"])
    async def resize(session: str, terminal: Terminal) -> None:
        if link := find(session).link:
            await link.send(terminal)
