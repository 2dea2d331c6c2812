"""What a buyer decides once, for all of its jobs."""

from dataclasses import dataclass

from meshpeer.protocol.money import USDC

NEW_HOST_LIMIT = 100 * USDC  # where the user has set neither that limit nor a budget


@dataclass(frozen=True)
class Preferences:
    budget: int | None = None
    new_host_limit: int | None = None  # spent at any host that has finished no job; and locked at all of them
    idle_refund_ms: int = 3_600_000
