"""One node's links to the other nodes of its job. They carry IP packets, so any training engine works.

Each host sends on libp2p streams that it opened itself, so only the job's hosts can read or add packets.
"""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from ipaddress import IPv4Address

import trio

from meshpeer.peer.concurrency import Notifier, together
from meshpeer.peer.discovery.directory import open_listing
from meshpeer.peer.interfaces.runtime import TUN_NAME, NetworkIsolation, TunDevice
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.messaging.link import Link, Links
from meshpeer.protocol import limits
from meshpeer.protocol.errors import PeerError, PeerFault, Refused
from meshpeer.protocol.messages import Chunk, Done, Node, OpenOverlay

FIRST = IPv4Address("198.18.0.1")  # set aside for tests of networks, so no LAN has it
MASTER_PORT = 29_500
QUEUED_PACKETS = 1024  # for all the other nodes together; a packet may be 64 kB
SENT_AT_ONCE = 8
RETRY_S = 0.5
_SOURCE, _TARGET = slice(12, 16), slice(16, 20)


class OverlayNetwork:
    def __init__(self, system: System, links: Links, lease: str, nodes: Sequence[Node]) -> None:
        own = [
            rank
            for rank, node in enumerate(nodes)
            if (node.record.signer, node.lease) == (system.identity.id, lease)
        ]
        if len(own) != 1 or len({node.record.signer for node in nodes}) < len(nodes):
            raise PeerFault("the nodes are not this host and others")
        self.rank = own[0]
        self.address = str(FIRST + own[0])
        self._network = system.network
        self._links = links
        self._nodes = nodes
        self._contacts = [open_listing(system.mesh, node.record)[0].contact for node in nodes]
        self._others = [rank for rank in range(len(nodes)) if rank != self.rank]
        self._out: dict[int, Link] = {}
        self._in: dict[int, Link] = {}
        self._tun: TunDevice | None = None
        self._closed = self.whole = False
        self._changed = Notifier()

    def environment(self, gpus: int, network_isolation: NetworkIsolation | None) -> dict[str, str]:
        """Return the variables that locate the other nodes. torchrun reads PET_*, and a script the rest."""
        master, interface = (str(FIRST), TUN_NAME) if network_isolation == "private" else ("127.0.0.1", "lo")
        shared = {"MASTER_ADDR": master, "MASTER_PORT": MASTER_PORT, "NNODES": len(self._nodes)}
        shared |= {"NODE_RANK": self.rank, "NPROC_PER_NODE": gpus}
        env = shared | {f"PET_{name}": value for name, value in shared.items()}
        env |= {"RANK": self.rank, "WORLD_SIZE": len(self._nodes), "LOCAL_RANK": 0}
        env |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        return {name: str(value) for name, value in env.items()}

    async def _reach(self, rank: int) -> None:
        """Open a direct link to a node. A relay's owner did not offer to carry a job's traffic."""
        contact = self._contacts[rank]
        while True:
            with suppress(PeerError):
                await self._network.upgrade_to_direct(contact)
                link, _ = await self._links.begin(contact, OpenOverlay(lease=self._nodes[rank].lease), Done)
                if link.stream.path.startswith("direct"):
                    self._out[rank] = link
                    return
                link.close()
            await trio.sleep(RETRY_S)

    async def unreached(self) -> tuple[int, ...]:
        with trio.move_on_after(limits.REACH_S):
            await together([partial(self._reach, rank) for rank in self._others])
        unreached = tuple(rank for rank in self._others if rank not in self._out)
        self.whole = not unreached
        return unreached

    async def carry(self, tun: TunDevice | None) -> None:
        if tun is None:
            await trio.sleep_forever()
        self._tun = tun
        self._changed.notify_all()
        async with trio.open_nursery() as nursery:
            queues = {}
            for rank in self._others:
                sender, waiting = trio.open_memory_channel[bytes](QUEUED_PACKETS // len(self._others))
                queues[(FIRST + rank).packed] = sender
                nursery.start_soon(self._send, rank, waiting)
            while True:
                for packet in await tun.read():
                    if queue := queues.get(packet[_TARGET]):
                        with suppress(trio.WouldBlock):  # as a router would drop it
                            queue.send_nowait(packet)

    async def _send(self, rank: int, waiting: trio.MemoryReceiveChannel[bytes]) -> None:
        """Send a node its packets. The job's own TCP sends again what a cut link loses."""
        async for first in waiting:
            packets = [first]
            with suppress(trio.WouldBlock):
                while len(packets) < SENT_AT_ONCE:
                    packets.append(waiting.receive_nowait())
            if rank not in self._out:
                await self._reach(rank)
            try:
                await self._out[rank].send(*(Chunk(data=packet) for packet in packets))
            except PeerError:
                del self._out[rank]

    async def receive(self, link: Link) -> None:
        rank = next((r for r in self._others if self._contacts[r].peer == link.peer), None)
        if rank is None:
            raise Refused("you are not a node of that job")
        if earlier := self._in.get(rank):
            earlier.close()
        self._in[rank] = link
        route = (FIRST + rank).packed + (FIRST + self.rank).packed
        link.stream.set_priority(True)
        with closing(link):
            await link.send(Done())
            await self._changed.until(lambda: self._tun or self._closed or not link.is_open)
            while self._tun:
                packet = (await link.receive(Chunk, within_s=math.inf)).data
                # Check the addresses, or another node could route packets through the job's namespace.
                if packet[0] >> 4 == 4 and packet[_SOURCE] + packet[_TARGET] == route:
                    self._tun.write(packet)

    def close(self) -> None:
        self._closed = True
        self._changed.notify_all()
        for link in (*self._out.values(), *self._in.values()):
            link.close()
