"""Both ends of a link that carries a command which runs beside a job."""

import math
from contextlib import closing, suppress

import trio

from meshpeer.peer.concurrency import race
from meshpeer.peer.interfaces.runtime import ExecSession, SendOutput
from meshpeer.peer.messaging import tunnel
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, PeerError
from meshpeer.protocol.messages import Chunk, Done, Eof, Exited, Output, Terminal


async def serve_session(link: Link, exec_session: ExecSession) -> None:
    """Carry a running command's input and output over the link, until the buyer hangs up."""
    answered = trio.Event()

    async def send_output(stream: int, data: bytes) -> None:
        await answered.wait()
        await link.send(Output(stream=stream, data=data))

    async def send_output_and_exit() -> None:
        code = await exec_session.wait(send_output)
        await answered.wait()
        await link.send(Exited(code=code))
        await trio.sleep(limits.IDLE_LINK_S)  # the buyer hangs up, once it has read it all

    async def receive_input() -> None:
        await link.send(Done())
        answered.set()
        while True:
            match await link.receive(Chunk, Eof, Terminal, within_s=math.inf):
                case Terminal() as terminal:
                    await exec_session.resize(terminal)
                case message:
                    await exec_session.write(message.data if isinstance(message, Chunk) else b"")

    await race(send_output_and_exit, receive_input)


class RemoteExecSession:
    """A command that runs at the far end of a link."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def write(self, data: bytes) -> None:
        with suppress(LinkLost):
            await tunnel.send_bytes(self._link, data)

    async def resize(self, terminal: Terminal) -> None:
        with suppress(LinkLost):
            await self._link.send(terminal)

    async def wait(self, send_output: SendOutput) -> int:
        with closing(self._link):
            while True:
                try:
                    received: Output | Exited = await self._link.receive(Output, Exited, within_s=math.inf)
                except PeerError:
                    return 137  # the job has ended
                if isinstance(received, Exited):
                    return received.code
                await send_output(received.stream, received.data)
