"""When to send a failed HTTP request again."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx
import trio

from meshpeer.protocol.errors import MeshError

WAITS_S = (0.25, 0.5, 1, 2, 4, 8, 16)
LONGEST_ASKED_WAIT_S = 900  # the hub counts requests in windows of 5 minutes


class TransientError(MeshError):
    """Another try, or another host, may do better."""

    def __init__(self, message: str, asked_wait_s: float = 0) -> None:
        super().__init__(message)
        self.asked_wait_s = asked_wait_s


def asked_wait_s(headers: Mapping[str, str]) -> float:
    """Return how long a server asks us to wait, by `Retry-After` or by a `RateLimit` that is used up."""
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    resets = re.findall(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})", headers.get("ratelimit", ""))
    # The reset is given in whole seconds, so the window may last up to one more.
    return max((int(seconds) + 1 for seconds in resets), default=0)


class Backoff:
    """The waits between the tries of one request."""

    def __init__(self) -> None:
        self._failures = 0

    async def wait_after(self, error: Exception) -> None:
        """Wait for the next try. Raises the error if there is to be none."""
        if isinstance(error, httpx.LocalProtocolError):  # our own request is at fault
            raise error
        asked_s = error.asked_wait_s if isinstance(error, TransientError) else 0
        if asked_s > LONGEST_ASKED_WAIT_S:
            raise TransientError(f"{error}, and asks for a wait of {asked_s / 60:.0f} minutes")
        if self._failures == len(WAITS_S):
            raise error
        await trio.sleep(max(WAITS_S[self._failures], asked_s))
        self._failures += 1
