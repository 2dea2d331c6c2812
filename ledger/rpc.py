"""JSON-RPC to a chain's nodes: falling back, backing off, and passing over nodes that lag. Blocking."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import trio

from meshpeer.ledger.chain import ChainDown, Rejected
from meshpeer.ledger.contracts.interfaces import CHANNELS_ABI, Interface
from meshpeer.protocol import limits
from meshpeer.protocol.errors import ChainError
from meshpeer.protocol.text import printable

T = TypeVar("T")

TIMEOUT_S = 10
BACK_OFF_S = (0.25, 1, 3)  # between rounds of all the nodes, while one of them may be only busy
PASSED_OVER_S = 60  # a node that failed goes to the back for this long
STALLED_S = 600
_RATE_LIMITED = (-32005, -32016, 429)


class NodeFault(Exception):
    """This node is of no use now. Another may be."""

    def __init__(self, said: str, *, passing: bool = True) -> None:
        super().__init__(printable(said[:200]))
        self.passing = passing


class NodeRefused(NodeFault):
    """It understood the request, and said no."""


class WrongChain(ChainError):
    """The node, the contracts or the token are not the ones in the settings."""


class Head(NamedTuple):
    number: int
    confirmed: int  # the newest block that is deep enough
    time_s: int
    base_fee_wei: int


class Node:
    def __init__(self, url: str) -> None:
        self.host = urlsplit(url).netloc.rpartition("@")[2]  # the rest of a URL often holds an API key
        self.failed_at = -math.inf
        self.vetted = False
        self._url = url
        self._resting_until = 0.0

    @cached_property
    def _session(self) -> Any:
        import requests

        session = requests.Session()
        session.trust_env = urlsplit(self._url).hostname not in ("127.0.0.1", "localhost", "::1")
        return session

    def call(self, method: str, *params: object) -> Any:
        if time.monotonic() < self._resting_until:
            raise NodeFault("limits our rate")
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            response = self._session.post(self._url, json=request, timeout=TIMEOUT_S, allow_redirects=False)
        except OSError:
            raise NodeFault("does not answer", passing=False) from None
        if response.status_code == 429:
            wait = response.headers.get("Retry-After", "")
            self._resting_until = time.monotonic() + min(int(wait) if wait.isdecimal() else 0, PASSED_OVER_S)
            raise NodeFault("limits our rate")
        try:
            reply = dict(response.json())
        except (ValueError, TypeError, RecursionError):
            status = response.status_code
            raise NodeFault(f"answers HTTP {status}, with no JSON-RPC", passing=status >= 500) from None
        if not (error := reply.get("error")):
            return reply["result"]
        error = error if isinstance(error, dict) else {"message": error}
        said = str(error.get("message"))
        if error.get("code") == 3 or "revert" in said:
            said = CHANNELS_ABI.describe_error(error.get("data")) or said.removeprefix("execution reverted: ")
            raise Rejected(f"The contract refuses: {printable(said[:200])}.")
        if error.get("code") in _RATE_LIMITED and method != "eth_getLogs":  # there it means "too many"
            raise NodeFault("limits our rate")
        raise NodeRefused(f"refuses: {said}")

    def number(self, method: str, *params: object) -> int:
        return int(self.call(method, *params), 16)

    def view(
        self, abi: Interface, address: str, function: str, *arguments: object, block: int | None = None
    ) -> Any:
        call = {"to": address, "data": "0x" + abi.encode_call(function, *arguments).hex()}
        answer = self.call("eth_call", call, "latest" if block is None else hex(block))
        return abi.decode_result(function, bytes.fromhex(answer[2:]))

    def block_time_s(self, number: int) -> int:
        return int(self.call("eth_getBlockByNumber", hex(number), False)["timestamp"], 16)


class Rpc:
    def __init__(
        self, urls: Sequence[str], confirmations: int = 0, vet: Callable[[Node], None] | None = None
    ) -> None:
        """`vet` looks each node over before its first use, and raises WrongChain."""
        self.confirmations = confirmations
        self._nodes = [Node(url) for url in urls]
        self._vet = vet
        self.confirmed, self._confirmed_at = 0, time.monotonic()  # the highest block that we have believed

    def attempt(self, work: Callable[[Node], T]) -> T:
        """All of `work` runs on one node, so that its answers agree with each other."""
        for wait_s in (*BACK_OFF_S, None):
            faults: dict[Node, Exception] = {}
            for node in sorted(
                self._nodes, key=lambda node: time.monotonic() < node.failed_at + PASSED_OVER_S
            ):
                try:
                    if self._vet and not node.vetted:
                        self._vet(node)
                        node.vetted = True
                    return work(node)
                except (NodeFault, WrongChain) as fault:
                    faults[node] = fault
                except (ValueError, TypeError, LookupError, AttributeError):
                    faults[node] = NodeFault("gives a malformed answer")
                node.failed_at = time.monotonic()
            if wait_s is None or not any(isinstance(f, NodeFault) and f.passing for f in faults.values()):
                break
            time.sleep(wait_s)
        said = "; ".join(f"{node.host} {fault}" for node, fault in faults.items())
        if all(isinstance(fault, WrongChain) for fault in faults.values()):
            raise WrongChain(f"The chain at {said}.")
        raise ChainDown(f"The chain at {said}. Check the node, or list others in `fallback_urls`.")

    async def run(self, work: Callable[[Node], T]) -> T:
        return await trio.to_thread.run_sync(self.attempt, work, abandon_on_cancel=True)

    def head(self, node: Node) -> Head:
        """Never older than one seen before, whichever node answers."""
        block = node.call("eth_getBlockByNumber", "latest", False)
        number, time_s, base_fee_wei = (
            int(block[key], 16) for key in ("number", "timestamp", "baseFeePerGas")
        )
        if not self.confirmations:  # a development chain, which mines only when it is asked to
            return Head(number, number, max(time_s, int(time.time())), base_fee_wei)
        if time_s < time.time() - limits.CLOCK_SKEW_MS / 1000:
            raise NodeFault("is hours behind, or this machine's clock is wrong", passing=False)
        if number - self.confirmations > self.confirmed:
            self.confirmed, self._confirmed_at = number - self.confirmations, time.monotonic()
        if number < self.confirmed:
            raise NodeFault(f"lags {self.confirmed + self.confirmations - number} blocks behind")
        if time.monotonic() - self._confirmed_at > STALLED_S:
            raise NodeFault(f"is stuck at block {number}", passing=False)
        return Head(number, self.confirmed, time_s, base_fee_wei)
