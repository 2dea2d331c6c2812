"""Records over GossipSub, on one topic for each class of GPU."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import trio
from libp2p.peer.id import ID
from libp2p.pubsub import gossipsub, pubsub
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.pubsub import Pubsub
from libp2p.pubsub.rpc_queue import RpcQueue
from libp2p.utils.varint import read_varint_prefixed_bytes_limited

from meshpeer.market.rate_limit import Rate, RateLimiter
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.network import RecordSink
from meshpeer.protocol import limits
from meshpeer.protocol.errors import PeerFault

QUEUED_MESSAGES = 256  # for one peer; the library drops all past 32
MESSAGES_OF_SOURCE = Rate(300, 50)  # that are new to us, or that it asks us for
ORDERS_IN_MESSAGE = 64


class Router(gossipsub.GossipSub):
    def _notify_mesh_peer_added(self, peer_id: ID, topic: str) -> None:
        """Recent messages are offered only outside the mesh, so one who has just entered would miss them."""
        if self.pubsub and (recent := self.mcache.window(topic)):
            self.pubsub.manager.run_task(self.emit_ihave, topic, recent[:QUEUED_MESSAGES], peer_id)


def _router() -> gossipsub.GossipSub:
    router: Any = Router(
        [gossipsub.PROTOCOL_ID_V11],
        degree=4,  # each copy of a message costs a node milliseconds
        degree_low=3,
        degree_high=8,
        heartbeat_interval=1,  # the mesh forms on heartbeats, which are 120 s apart by default
        max_messages_per_topic_per_second=1000,  # the default of 10 drops honest bursts
        adaptive_gossip_enabled=False,
        eclipse_protection_enabled=False,  # it wants three IP addresses in each mesh, which a LAN may lack
    )
    router.scorer = None  # by default it weighs nothing, and remembers peers that have gone
    router.recent_message_deliveries = defaultdict(partial(deque, maxlen=0))  # never read, and never cleared
    return cast(gossipsub.GossipSub, router)


class RecordGossip(Pubsub):
    router: Any

    def __init__(self, host: Any) -> None:
        vars(pubsub)["RpcQueue"] = partial(RpcQueue, QUEUED_MESSAGES, limits.REQUEST_BYTES)
        super().__init__(host, _router(), allowed_topics=frozenset())
        self.counter = time.time_ns()  # in seconds, a quick restart would repeat message ids
        self._sink: RecordSink | None = None
        self._rate_limiter = RateLimiter(MESSAGES_OF_SOURCE)
        self._listening = trio.Event()
        self._inbound: Counter[ID] = Counter()
        self._greeting: set[ID] = set()

    async def stream_handler(self, stream: Any) -> None:
        """One message at a time, where the library would start a task for each."""
        peer, peer_share = stream.muxed_conn.peer_id, stream.muxed_conn.connection.peer_share
        rate_limited = partial(self._within_rate, peer_share.source)
        self._inbound[peer] += 1
        try:
            await self._listening.wait()
            while True:
                rpc = rpc_pb2.RPC.FromString(
                    await read_varint_prefixed_bytes_limited(stream, limits.REQUEST_BYTES)
                )
                for subscription in rpc.subscriptions[:ORDERS_IN_MESSAGE]:
                    self.handle_subscription(peer, subscription)
                for message in rpc.publish[:ORDERS_IN_MESSAGE]:
                    if self._is_wanted(message) and rate_limited():
                        await peer_share.take_turn()
                        await self.push_msg(peer, message)
                if rpc.HasField("control"):
                    await self._obey(rpc.control, peer, rate_limited)
        finally:
            self._inbound[peer] -= 1
            if not self._inbound[peer]:
                del self._inbound[peer]
                self._forget_all_subscriptions(peer)
            ours: Any = self.peers.get(peer)
            if ours is None or ours.muxed_conn.is_closed:
                self._handle_dead_peer(peer)

    async def _handle_new_peer(self, peer_id: ID) -> None:
        """Two connections at once would each open a stream, and the task of one would wait for ever."""
        if peer_id not in self._greeting:
            self._greeting.add(peer_id)
            try:
                await super()._handle_new_peer(peer_id)
            finally:
                self._greeting.remove(peer_id)

    def _within_rate(self, source: str) -> bool:
        return self._rate_limiter.take(source, monotonic_ms())

    def _is_wanted(self, message: Any) -> bool:
        ours = set(message.topicIDs) <= (self.allowed_topics or set()) and len(message.seqno) <= 8
        return ours and self._is_subscribed_to_msg(message) and not self._is_msg_seen(message)

    async def _obey(self, control: Any, peer: ID, rate_limited: Callable[[], bool]) -> None:
        """The library keeps state for any topic that it is told of, and sends all that it is asked for."""
        router = self.router

        def ours(orders: Any) -> list[Any]:
            return [order for order in orders[:ORDERS_IN_MESSAGE] if order.topicID in self.topic_ids]

        for order in ours(control.ihave):
            del order.messageIDs[QUEUED_MESSAGES:]
            await router.handle_ihave(order, peer)
        for order in control.iwant[:1]:
            wanted = [name for name in order.messageIDs[:QUEUED_MESSAGES] if rate_limited()]
            await router.handle_iwant(rpc_pb2.ControlIWant(messageIDs=wanted), peer)
        for order in ours(control.graft):
            await router.handle_graft(order, peer)
        for order in ours(control.prune):  # without its list of peers to dial
            await router.handle_prune(rpc_pb2.ControlPrune(topicID=order.topicID), peer)

    def _forget_all_subscriptions(self, peer_id: ID) -> None:
        """A peer that is back on another connection will not say them again."""
        if peer_id not in self._inbound:
            super()._forget_all_subscriptions(peer_id)

    def _handle_dead_peer(self, peer_id: ID) -> None:
        if ours := self.peers.get(peer_id):
            self.manager.run_task(ours.reset)
        super()._handle_dead_peer(peer_id)
        self.router.remove_peer(peer_id)  # which the library skips for a peer that only ever called us
        for waiting in self.router.back_off.values():
            waiting.pop(peer_id, None)

    async def listen(self, topics: Sequence[str], sink: RecordSink) -> None:
        def is_open(forwarder: ID, message: Any) -> bool:
            try:
                sink.inspect(message.data)
            except PeerFault:
                return False
            return True

        self._sink = sink
        self.allowed_topics = frozenset(topics)
        for topic in topics:
            self.set_topic_validator(topic, is_open, is_async_validator=False)
        await self.set_listening(True)
        self._listening.set()

    async def set_listening(self, listening: bool) -> None:
        for topic in sorted(self.allowed_topics or ()):
            await (self.subscribe if listening else self.unsubscribe)(topic)

    def notify_subscriptions(self, publish_message: Any) -> None:
        """Straight to the sink: a subscription's queue drops all past 32 messages."""
        if self._sink:
            self._sink.receive_record(publish_message.data, str(ID(publish_message.from_id)))
