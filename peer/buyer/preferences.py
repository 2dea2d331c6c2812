"""What a buyer decides once, for all of its jobs."""

from dataclasses import dataclass

from meshpeer.protocol.money import USDC


@dataclass(frozen=True)
class Preferences:
    budget: int | None = None
    new_host_limit: int = 100 * USDC  # spent at any host that has finished no job; and locked at all of them
    idle_refund_ms: int = 3_600_000
