"""Circuit relay v2, as the relay. What it carries is encrypted from end to end.

The library's relay lets anyone reserve in another's name, and ends one circuit when another closes.
"""

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

import trio
from libp2p.peer.id import ID

from meshpeer.peer.concurrency import race
from meshpeer.peer.net import circuit
from meshpeer.peer.net.circuit import pb
from meshpeer.peer.net.connections import Connection, Connections, connection_of
from meshpeer.peer.net.muxer import FIN, FIRST_WINDOW_BYTES, Stream
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost

PIECE_BYTES = 4 * 65_000
WINDOW_BYTES = 4 * limits.MIB
BURST_S = 0.25


@dataclass(frozen=True)
class Quotas:
    hosts: int
    circuits: int
    host_bytes_a_second: int
    bytes_a_day: int


class Throttle:
    """A token bucket of bytes, kept as the time at which it will be full again."""

    def __init__(self, bytes_a_second: float, burst_s: float) -> None:
        self._rate = bytes_a_second
        self._burst_s = burst_s
        self._full_at = 0.0

    def spend(self, size: int) -> float:
        """Take bytes from the bucket. Returns how long to wait, which is negative if some are left."""
        now = trio.current_time()
        self._full_at = max(self._full_at, now) + size / self._rate
        return self._full_at - self._burst_s - now


class Relay:
    def __init__(self, connections: Connections, quotas: Quotas) -> None:
        self.circuits: dict[Stream, tuple[str, str]] = {}  # each with its caller's address and its host
        self.carried_bytes = self.refused = 0
        self._quotas = quotas
        self._hosts: dict[str, tuple[Connection, Throttle]] = {}
        self._today = Throttle(quotas.bytes_a_day / 86_400, 86_400)
        connections.held_bytes = limits.RELAY_HELD_BYTES

    @property
    def hosts(self) -> int:
        self._hosts = {peer: held for peer, held in self._hosts.items() if not held[0].closed.is_set()}
        return len(self._hosts)

    @property
    def slowed(self) -> bool:
        """Whether the day's quota of traffic is spent."""
        return self._today.spend(0) > 0

    async def serve(self, stream: Stream) -> None:
        message = await circuit.receive(stream, pb.HopMessage)
        caller = connection_of(stream)
        answer = pb.HopMessage(type=pb.HopMessage.STATUS)
        if caller.relay:
            answer.status = pb.PERMISSION_DENIED
        elif message.type == pb.HopMessage.RESERVE:
            answer.status = self._reserve(caller)
            answer.reservation.expire = int(time.time()) + 3600
        else:
            host = str(ID(message.peer.id[:64]))
            status = await self._connect(stream, host)
            if status is None:
                stream.close()
                return
            answer.status = status
        if answer.status in (pb.RESERVATION_REFUSED, pb.RESOURCE_LIMIT_EXCEEDED):
            self.refused += 1
        await circuit.send(stream, answer)
        stream.close(FIN)

    def _reserve(self, host: Connection) -> int:
        """Give a host a reservation, in place of any that it had. Returns the status to answer with."""
        new_throttle = Throttle(self._quotas.host_bytes_a_second, BURST_S)
        earlier, throttle = self._hosts.pop(host.peer, (host, new_throttle))
        earlier.is_relayed_host = False
        full = self.hosts >= self._quotas.hosts
        source = host.peer_share.source
        same_source = sum(1 for other, _ in self._hosts.values() if other.peer_share.source == source)
        if full or same_source >= limits.RELAYED_HOSTS_OF_SOURCE:
            return int(pb.RESERVATION_REFUSED)
        self._hosts[host.peer] = host, throttle
        host.is_relayed_host = True
        return int(pb.OK)

    async def _connect(self, near: Stream, peer: str) -> int | None:
        """Carry a circuit to a host until it ends, and return None. If it cannot begin, return the status."""
        if peer not in self._hosts:
            return int(pb.NO_RESERVATION)
        host, throttle = self._hosts[peer]
        source = near.muxer.peer_share.source
        if not self._make_room(source, peer):
            return int(pb.RESOURCE_LIMIT_EXCEEDED)
        self.circuits[near] = source, peer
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
                    partial(self._carry, near, far, throttle), partial(self._carry, far, near, throttle)
                )
            finally:
                far.close()
        finally:
            self.circuits.pop(near, None)
        return None

    def _make_room(self, source: str, host: str) -> bool:
        """Make room for one more circuit, and return whether there is any.

        When the relay is full, an address that holds more circuits than the newcomer's loses its newest.
        """
        to_host = {stream: ends for stream, ends in self.circuits.items() if ends[1] == host}
        from_source = sum(1 for caller, _ in to_host.values() if caller == source)
        if from_source >= limits.CIRCUITS_OF_SOURCE_TO_HOST:
            return False
        if len(to_host) < limits.CIRCUITS_TO_HOST and len(self.circuits) < self._quotas.circuits:
            return True
        rivals = to_host if len(to_host) >= limits.CIRCUITS_TO_HOST else self.circuits
        held = Counter(caller for caller, _ in rivals.values())
        newest = max(reversed(rivals), key=lambda stream: held[rivals[stream][0]])
        if held[rivals[newest][0]] <= held[source] + 1:
            return False
        del self.circuits[newest]
        newest.close()
        return True

    async def _carry(self, source: Stream, sink: Stream, throttle: Throttle) -> None:
        """Copy one direction of a circuit.

        Past a quota, the circuit is slowed but never cut, so that a job's heartbeats and payments go on.
        """
        piece = PIECE_BYTES
        while True:
            await source.wait_for(1)
            await source.muxer.peer_share.take_turn()
            data = source.take(piece)
            await sink.write(data)
            self.carried_bytes += len(data)
            owed_s = max(throttle.spend(len(data)), self._today.spend(len(data)))
            spent = owed_s > 1
            piece = limits.LEAST_RELAYED_BYTES_A_SECOND if spent else PIECE_BYTES
            source.most_window = FIRST_WINDOW_BYTES if spent else WINDOW_BYTES
            # Bytes that were accepted at full speed are forwarded at full speed. Otherwise a payment could
            # wait for minutes behind them.
            if owed_s > 0 and source.outstanding <= source.most_window:
                await trio.sleep(min(owed_s, len(data) / limits.LEAST_RELAYED_BYTES_A_SECOND))
