"""multistream-select 1.0. The library's reads names of any length, and takes a round trip more."""

from collections.abc import Container
from typing import Protocol

from meshpeer.protocol.errors import LinkLost

HEADER, NO = "/multistream/1.0.0", "na"
PROPOSALS = 8


class Channel(Protocol):
    async def read(self, size: int) -> bytes: ...

    async def write(self, data: bytes) -> None: ...


def lines(*names: str) -> bytes:
    return b"".join(bytes([len(name) + 1]) + f"{name}\n".encode() for name in names)


async def _line(channel: Channel) -> str:
    (size,) = await channel.read(1)
    if not 0 < size < 128:
        raise LinkLost("it does not speak libp2p")
    return (await channel.read(size))[:-1].decode(errors="replace")


async def _header(channel: Channel) -> None:
    if await _line(channel) != HEADER:
        raise LinkLost("it does not speak libp2p")


async def propose(channel: Channel, protocol: str) -> None:
    """Data may follow at once."""
    await channel.write(lines(HEADER, protocol))


async def answer_to_proposal(channel: Channel) -> str:
    await _header(channel)
    return await _line(channel)


async def select(channel: Channel, protocol: str) -> None:
    await propose(channel, protocol)
    if await answer_to_proposal(channel) != protocol:
        raise LinkLost(f"it does not speak {protocol}")


async def choose(channel: Channel, spoken: Container[str]) -> str:
    await channel.write(lines(HEADER))
    await _header(channel)
    for _ in range(PROPOSALS):
        name = await _line(channel)
        await channel.write(lines(name if name in spoken else NO))
        if name in spoken:
            return name
    raise LinkLost("it speaks nothing that we do")
