"""Records over GossipSub, on one topic for each class of GPU."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from libp2p.peer.id import ID
from libp2p.pubsub import gossipsub, pubsub
from libp2p.pubsub.pubsub import Pubsub
from libp2p.pubsub.rpc_queue import RpcQueue

from meshpeer.peer.world import RecordSink
from meshpeer.protocol import limits
from meshpeer.protocol.errors import PeerFault

log = logging.getLogger(__name__)

QUEUED_MESSAGES = 512  # for one peer; the library drops all past 32


def new_router() -> gossipsub.GossipSub:
    return gossipsub.GossipSub(
        [gossipsub.PROTOCOL_ID_V11],
        degree=4,  # each copy of a message costs a node milliseconds
        degree_low=3,
        degree_high=8,
        heartbeat_interval=2,  # the mesh forms on heartbeats, which are 120 s apart by default
        max_messages_per_topic_per_second=200,  # the default of 10 drops honest bursts
        adaptive_gossip_enabled=False,
        eclipse_protection_enabled=False,  # it wants three IP addresses in each mesh, which a LAN may lack
    )


class RecordGossip(Pubsub):
    def __init__(self, host: Any, router: gossipsub.GossipSub) -> None:
        vars(pubsub)["RpcQueue"] = partial(RpcQueue, QUEUED_MESSAGES)
        super().__init__(host, router, max_inbound_rpc_size=16 * limits.SIGNED_BYTES)
        self.counter = time.time_ns()  # in seconds, a quick restart would repeat message ids
        self._sink: RecordSink | None = None

    async def listen(self, topics: Sequence[str], sink: RecordSink) -> None:
        def sound(forwarder: ID, message: Any) -> bool:
            try:
                sink.inspect(message.data)
            except PeerFault:
                return False
            return True

        self._sink = sink
        self.allowed_topics = frozenset(topics)
        for topic in topics:
            self.set_topic_validator(topic, sound, is_async_validator=False)
        await self.set_listening(True)

    async def set_listening(self, listening: bool) -> None:
        for topic in sorted(self.allowed_topics or ()):
            await (self.subscribe if listening else self.unsubscribe)(topic)

    def notify_subscriptions(self, publish_message: Any) -> None:
        """Straight to the sink: a subscription's queue drops all past 32 messages."""
        if self._sink:
            self._sink.hear(publish_message.data)

    async def push_msg(self, msg_forwarder: ID, msg: Any) -> None:
        try:
            await super().push_msg(msg_forwarder, msg)
        except Exception:  # a malformed key in a stranger's message would end the whole service
            log.debug("dropped a gossip message", exc_info=True)
