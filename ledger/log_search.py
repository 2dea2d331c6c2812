"""Finding the channels that were opened, in the chain's logs, from the newest block back.

The contract's event does not index the payer, so the logs of every block must be read.
"""

from functools import partial
from typing import Any

import trio

from meshpeer.ledger.chain import Openings
from meshpeer.ledger.contracts.interfaces import CHANNELS_ABI
from meshpeer.ledger.rpc import Node, NodeRefused, Rpc
from meshpeer.ledger.vouchers import CHANNELS
from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.leases import ChannelConfig

# Each RPC service caps the blocks of one query, and has its own error for it. These are the usual caps.
QUERY_BLOCKS = 100_000, 10_000, 2000, 1000, 500, 100, 10, 1
QUERIES_AT_ONCE = 4

Found = tuple[range, list[ChannelConfig]]


def _config(struct: dict[str, Any]) -> ChannelConfig:
    values: list[Any] = [value.lower() if isinstance(value, str) else value for value in struct.values()]
    return ChannelConfig(**dict(zip(ChannelConfig.model_fields, values, strict=True)))


def _created_in(blocks: range, node: Node) -> Found:
    """Read the newest of these blocks, as many as the node allows in one query."""
    query = {"address": CHANNELS, "topics": [CHANNELS_ABI.event_topic("ChannelCreated")]}
    while True:
        try:
            logs = node.call("eth_getLogs", query | {"fromBlock": hex(blocks[0]), "toBlock": hex(blocks[-1])})
        except NodeRefused:
            if len(blocks) == 1:
                raise
            blocks = blocks[-next(cap for cap in QUERY_BLOCKS if cap < len(blocks)) :]
        else:
            return blocks, [
                _config(CHANNELS_ABI.decode_event("ChannelCreated", log)["config"]) for log in logs
            ]


class LogSearch:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc
        self._query_blocks: int | None = None  # the most that the node has been seen to allow

    async def _query_all(self, parts: list[range]) -> dict[range, Found | ChainError]:
        results: dict[range, Found | ChainError] = {}

        async def query(part: range) -> None:
            try:
                results[part] = await self._rpc.run(partial(_created_in, part))
            except ChainError as error:
                results[part] = error

        async with trio.open_nursery() as nursery:
            for part in parts:
                nursery.start_soon(query, part)
        return results

    async def page(self, before_block: int | None) -> Openings:
        """Read the blocks below that one with a few queries, and keep those that leave no gap."""
        if before_block is None:
            before_block = 1 + await self._rpc.run(lambda node: self._rpc.head(node).confirmed)
        size = self._query_blocks or QUERY_BLOCKS[0]
        ends = range(before_block, 0, -size)[: QUERIES_AT_ONCE if self._query_blocks else 1]
        parts = [range(max(end - size, 0), end) for end in ends]
        results = await self._query_all(parts)
        first_block = before_block
        configs: list[ChannelConfig] = []
        for part in parts:
            result = results[part]
            if isinstance(result, ChainError):
                if first_block == before_block:
                    raise result
                break
            read, found = result
            configs += found
            first_block = read[0]
            if read != part:
                self._query_blocks = len(read)
                break
            self._query_blocks = size
        time_s = await self._rpc.run(lambda node: node.block_time_s(first_block)) if first_block else 0
        return Openings(configs, first_block, time_s)
