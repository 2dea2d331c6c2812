"""multistream-select 1.0. The library's version reads names of any length, and takes one more round trip."""

from collections.abc import Container
from typing import Protocol

from meshpeer.protocol.errors import LinkLost

HEADER = "/multistream/1.0.0"
NO = "na"
PROPOSALS = 8


class Channel(Protocol):
    async def read(self, size: int) -> bytes: ...

    async def write(self, data: bytes) -> None: ...


def lines(*names: str) -> bytes:
    return b"".join(bytes([len(name) + 1]) + f"{name}\n".encode() for name in names)


async def _read_line(channel: Channel) -> str:
    (size,) = await channel.read(1)
    if not 0 < size < 128:
        raise LinkLost("it does not speak libp2p")
    return (await channel.read(size))[:-1].decode(errors="replace")


async def _read_header(channel: Channel) -> None:
    if await _read_line(channel) != HEADER:
        raise LinkLost("it does not speak libp2p")


async def propose(channel: Channel, protocol: str) -> None:
    """Propose a protocol, without waiting for the answer. Data may follow at once."""
    await channel.write(lines(HEADER, protocol))


async def answer_to_proposal(channel: Channel) -> str:
    await _read_header(channel)
    return await _read_line(channel)


async def select(channel: Channel, protocol: str) -> None:
    await propose(channel, protocol)
    if await answer_to_proposal(channel) != protocol:
        raise LinkLost(f"it does not speak {protocol}")


async def choose(channel: Channel, supported: Container[str]) -> str:
    """Answer the peer's proposals until it names a supported protocol, and return that."""
    await channel.write(lines(HEADER))
    await _read_header(channel)
    for _ in range(PROPOSALS):
        name = await _read_line(channel)
        await channel.write(lines(name if name in supported else NO))
        if name in supported:
            return name
    raise LinkLost("it speaks nothing that we do")
