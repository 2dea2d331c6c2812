"""A port on loopback for this user alone. Unlike a socket file it has no mode, so callers are checked."""

import os
import socket
import struct
import sys
from collections import deque
from contextlib import suppress
from ipaddress import ip_address

import psutil

from meshpeer.protocol.errors import MeshError

HOST = "127.0.0.1"
PORTS = range(18_000, 30_000)  # below those that the kernel gives to outgoing connections
# Constants of Linux's sock_diag interface.
_SOCK_DIAG = 4
_BY_FAMILY = 20
_REQUEST = 1
_ANY = 2**32 - 1
_OWNER_AT = 80  # the offset of the socket's uid in an answer; its inode follows
_recent_callers = deque[int](maxlen=8)  # process ids


def listen_near(port: int, wanted: int | None) -> socket.socket:
    """Listen on `wanted`, or else on a local port derived from the job's `port`.

    So the same port of a job gets the same local port in each run, for as long as that is free.
    """
    preferred = [wanted] if wanted else []
    first = (port - 8000) % 10_000
    for candidate in [*preferred, *PORTS[first : first + 2000]]:
        with suppress(OSError):
            return socket.create_server((HOST, candidate), backlog=1024)
    raise MeshError("No local port is free for the service.")


def _ask_kernel(theirs: tuple[str, int], ours: tuple[str, int]) -> tuple[int, int]:
    """Return the uid and the inode of the caller's socket, through sock_diag."""
    ends = struct.pack(
        "!HH16s16s", theirs[1], ours[1], socket.inet_aton(theirs[0]), socket.inet_aton(ours[0])
    )
    request = (
        struct.pack("BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY)
        + ends
        + struct.pack("III", 0, _ANY, _ANY)
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(request), _BY_FAMILY, _REQUEST, 0, 0) + request)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    if struct.unpack_from("H", answer, 4)[0] != _BY_FAMILY:
        raise OSError
    return struct.unpack_from("II", answer, _OWNER_AT)


def _read_tables(theirs: tuple[str, int], ours: tuple[str, int]) -> tuple[int, int]:
    """Return the same as `_ask_kernel`, from /proc. It is slower, and is for kernels without sock_diag."""
    first, second = (
        f"{int.from_bytes(socket.inet_aton(ip), sys.byteorder):08X}:{port:04X}" for ip, port in (theirs, ours)
    )
    for name in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/self/net/{name}") as table:
            for row in map(str.split, table):
                if row[1].endswith(first) and row[2].endswith(second):
                    return int(row[7]), int(row[9])
    return 0, 0


def _is_same_end(listed: tuple[str, int] | tuple[()], wanted: tuple[str, int]) -> bool:
    """Whether two addresses are the same. IPv6 sockets list IPv4 as ::ffff:a.b.c.d, or ::a.b.c.d on macOS."""
    if not listed or listed[1] != wanted[1]:
        return False
    prefix, ipv4 = divmod(int(ip_address(listed[0])), 2**32)
    return prefix in (0, 0xFFFF) and ipv4 == int(ip_address(wanted[0]))


def _holds_caller(pid: int, theirs: tuple[str, int], ours: tuple[str, int]) -> bool:
    """Whether the process is this user's, and has the caller's end of the connection."""
    with suppress(psutil.Error, OSError, RuntimeError, ValueError):
        process = psutil.Process(pid)
        return process.uids().real == os.getuid() and any(
            _is_same_end(each.laddr, theirs) and _is_same_end(each.raddr, ours)
            for each in process.net_connections("tcp")
        )
    return False


def _search_own_processes(theirs: tuple[str, int], ours: tuple[str, int]) -> bool:
    """Whether one of this user's processes made the connection. Any failure counts as no.

    This is for macOS, which lets a user list the sockets of their own processes.
    """
    if any(_holds_caller(pid, theirs, ours) for pid in tuple(_recent_callers)):  # a browser calls many times
        return True
    for pid in reversed(psutil.pids()):
        if _holds_caller(pid, theirs, ours):
            _recent_callers.appendleft(pid)
            return True
    return False


def is_ours(theirs: tuple[str, int], ours: tuple[str, int]) -> bool:
    """Whether this user made the connection. On Linux root may too, which is how WSL relays Windows."""
    if sys.platform != "linux":
        return _search_own_processes(theirs, ours)
    try:
        owner, inode = _ask_kernel(theirs, ours)
    except OSError:
        owner, inode = _read_tables(theirs, ours)
    return inode != 0 and owner in (0, os.geteuid())  # a closed socket has inode 0, and no real owner
