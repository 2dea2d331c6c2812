"""A job's log, on disk and over HTTP: frames of one kind byte, a 32-bit length and the data."""

import struct
from collections.abc import Callable, Iterator

STDOUT = 1
STDERR = 2
EVENT = 3  # a JSON object written by the agent, never by the host
VERDICT = 4

HEADER = struct.Struct("!BI")


def frame(kind: int, data: bytes) -> bytes:
    return HEADER.pack(kind, len(data)) + data


def read_frames(read: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield whole frames, and stop at a torn one."""
    while len(header := read(HEADER.size)) == HEADER.size:
        kind, size = HEADER.unpack(header)
        if kind not in (STDOUT, STDERR, EVENT, VERDICT) or len(data := read(size)) < size:
            return
        yield kind, data
