"""Circuit relay v2, as the relay. What it carries is encrypted from end to end.

The library's relay lets anyone reserve in another's name, and ends one circuit when another closes.
"""

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

import trio
from libp2p.peer.id import ID

from meshpeer.peer.bell import race
from meshpeer.peer.net import circuit
from meshpeer.peer.net.circuit import pb
from meshpeer.peer.net.connections import Connection, Connections, connection_of
from meshpeer.peer.net.muxer import FIN, Stream
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost

PIECE_BYTES = 4 * 65_000
BURST_S = 0.25


@dataclass(frozen=True)
class Quotas:
    hosts: int
    circuits: int
    host_bytes_a_second: int
    bytes_a_day: int


class Allowance:
    """A token bucket of bytes, kept as the time at which it will be full again."""

    def __init__(self, bytes_a_second: float, burst_s: float) -> None:
        self._rate, self._burst_s, self._full_at = bytes_a_second, burst_s, 0.0

    def spend(self, size: int) -> float:
        """Returns how long to wait."""
        now = trio.current_time()
        self._full_at = max(self._full_at, now) + size / self._rate
        return self._full_at - self._burst_s - now


class Relay:
    def __init__(self, connections: Connections, quotas: Quotas) -> None:
        self.circuits = 0
        self.carried_bytes = 0
        self._quotas = quotas
        self._hosts: dict[str, tuple[Connection, Allowance]] = {}
        self._open: Counter[tuple[str, str]] = Counter()  # by caller's address and host; "" stands for any
        self._today = Allowance(quotas.bytes_a_day / 86_400, 86_400)
        connections.held_bytes = limits.RELAY_HELD_BYTES

    @property
    def hosts(self) -> int:
        self._hosts = {peer: held for peer, held in self._hosts.items() if not held[0].closed.is_set()}
        return len(self._hosts)

    async def serve(self, stream: Stream) -> None:
        message, caller = await circuit.receive(stream, pb.HopMessage), connection_of(stream)
        answer = pb.HopMessage(type=pb.HopMessage.STATUS)
        if caller.relay:
            answer.status = pb.PERMISSION_DENIED
        elif message.type == pb.HopMessage.RESERVE:
            answer.status = self._reserve(caller)
            answer.reservation.expire = int(time.time()) + 3600
        elif (status := await self._connect(stream, str(ID(message.peer.id[:64])))) is None:
            return stream.close()
        else:
            answer.status = status
        await circuit.send(stream, answer)
        return stream.close(FIN)

    def _reserve(self, host: Connection) -> int:
        _, allowance = self._hosts.pop(
            host.peer, (None, Allowance(self._quotas.host_bytes_a_second, BURST_S))
        )
        full = self.hosts >= self._quotas.hosts
        alike = sum(other.party.source == host.party.source for other, _ in self._hosts.values())
        if full or alike >= limits.RELAYED_HOSTS_OF_SOURCE:
            return int(pb.RESERVATION_REFUSED)
        self._hosts[host.peer], host.reserved = (host, allowance), True
        return int(pb.OK)

    async def _connect(self, near: Stream, peer: str) -> int | None:
        """Returns why not, or None when the circuit has ended."""
        if peer not in self._hosts:
            return int(pb.NO_RESERVATION)
        (host, allowance), source = self._hosts[peer], near.muxer.party.source
        most = {
            (source, peer): limits.CIRCUITS_OF_SOURCE_TO_HOST,
            (source, ""): max(self._quotas.circuits // 4, 1),
            ("", peer): limits.CIRCUITS_TO_HOST,
            ("", ""): self._quotas.circuits,
        }
        if any(self._open[key] >= count for key, count in most.items()):
            return int(pb.RESOURCE_LIMIT_EXCEEDED)
        self._open.update(most.keys())
        self.circuits += 1
        try:
            caller = pb.PeerId(id=ID.from_base58(near.muxer.peer).to_bytes())
            try:
                call = pb.StopMessage(type=pb.StopMessage.CONNECT, peer=caller)
                far = await circuit.request(host, circuit.STOP, call)
            except LinkLost:
                return int(pb.CONNECTION_FAILED)
            try:
                await circuit.send(near, pb.HopMessage(type=pb.HopMessage.STATUS, status=pb.OK))
                await race(
                    partial(self._carry, near, far, allowance), partial(self._carry, far, near, allowance)
                )
            finally:
                far.close()
        finally:
            self.circuits -= 1
            self._open -= Counter(most.keys())
        return None

    async def _carry(self, source: Stream, sink: Stream, allowance: Allowance) -> None:
        """Past a quota a circuit slows and is never cut, so that a job's heartbeats and payments go on."""
        piece = PIECE_BYTES
        while True:
            await source.wait_for(1)
            await source.muxer.party.take_turn()
            await sink.write(data := source.take(piece))
            self.carried_bytes += len(data)
            owed_s = max(allowance.spend(len(data)), self._today.spend(len(data)))
            piece = limits.LEAST_RELAYED_BYTES_A_SECOND if owed_s > 1 else PIECE_BYTES
            if owed_s > 0:
                await trio.sleep(min(owed_s, len(data) / limits.LEAST_RELAYED_BYTES_A_SECOND))
