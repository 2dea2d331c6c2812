"""The provider's handle on a job's network namespace. It works through a `holder.py` process."""

import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import trio

from meshpeer.peer.interfaces.runtime import TUN_NAME
from meshpeer.protocol.errors import MeshError, Refused

HOLDER = Path(__file__).with_name("holder.py")
PACKET_BYTES = 65_536
PACKETS_AT_ONCE = 16
CONNECT_S = 10
CAP_SYS_ADMIN = 21  # its bit in a set of capabilities

NewSocket = Callable[[int], Awaitable[trio.socket.SocketType]]


class Tun:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd

    async def read(self) -> list[bytes]:
        packets: list[bytes] = []
        with suppress(OSError, trio.ClosedResourceError):
            if self._fd >= 0:
                await trio.lowlevel.wait_readable(self._fd)
            while len(packets) < PACKETS_AT_ONCE:
                packets.append(os.read(self._fd, PACKET_BYTES))
        if self._fd < 0:
            await trio.sleep_forever()
        return packets

    def write(self, packet: bytes) -> None:
        with suppress(OSError):
            os.write(self._fd, packet)

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._fd)
        os.close(self._fd)
        self._fd = -1


class NetworkNamespace:
    def __init__(self, pid: int | None) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [str(pid)] if pid else []
        with theirs:
            self.holder = subprocess.Popen(
                [sys.executable, "-IS", str(HOLDER), *arguments],
                stdin=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
        self._lock = trio.Lock()
        self._tun: Tun | None = None

    @classmethod
    async def open(cls, pid: int | None = None) -> Self:
        """Open the namespace of that process, or create a new one if no pid is given."""
        made = cls(pid)
        try:
            await made._ask("")
        except BaseException:
            made.close()
            raise
        return made

    async def _ask(self, request: str) -> list[int]:
        """Send the holder a request, and return the descriptors in its reply. An empty request only waits."""
        async with self._lock:
            try:
                if request:
                    self._socket.send(request.encode())
                with trio.CancelScope(shield=True):  # or the next caller would get this answer
                    await trio.lowlevel.wait_readable(self._socket)
                reply, fds, _, _ = socket.recv_fds(self._socket, 500, 1)
            except (OSError, ValueError, trio.ClosedResourceError):
                reply, fds = b"", []
        if reply != b"+":
            raise Refused(f"it cannot use the job's network ({reply.decode() or 'the job has ended'})")
        for fd in fds:
            os.set_inheritable(fd, False)
        return fds

    async def new_socket(self, family: int) -> trio.socket.SocketType:
        fds = await self._ask("4" if family == socket.AF_INET else "6")
        if not fds:
            raise Refused("it has too many open files")
        return trio.socket.socket(family, fileno=fds[0])

    async def open_tun(self, address: str) -> Tun:
        self._tun = Tun(*await self._ask(f"{TUN_NAME} {address}"))
        return self._tun

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        if self._tun:
            self._tun.close()
        trio.lowlevel.notify_closing(self._socket)
        self._socket.close()
        self.holder.kill()
        self.holder.wait()


async def can_make() -> bool:
    with suppress(MeshError, OSError):
        namespace = await NetworkNamespace.open()
        namespace.close()
        return True
    return False


def can_join() -> bool:
    """Whether a holder could join a container's namespace. For that it must inherit CAP_SYS_ADMIN."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    inherited = int(status["CapAmb" if os.geteuid() else "CapEff"], 16)
    return bool(inherited & (1 << CAP_SYS_ADMIN))


async def host_socket(family: int) -> trio.socket.SocketType:
    return trio.socket.socket(family)


async def connect(new_socket: NewSocket, port: int) -> trio.SocketStream:
    for family, loopback in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        made = await new_socket(family)
        try:
            with trio.move_on_after(CONNECT_S), suppress(OSError):
                await made.connect((loopback, port))
                return trio.SocketStream(trio.socket.socket(family, fileno=made.detach()))
        finally:
            made.close()
    raise Refused(f"nothing listens on port {port}")
