"""The replicas behind a service's URL: which are ready, and which should get the next request."""

from collections.abc import Collection
from contextlib import ExitStack

import h11
import trio

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.peer.buyer.host_client import HostClient
from meshpeer.peer.buyer.job.hooks import LeaseHooks
from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.messaging.tunnel import receive_bytes
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, PeerError, Refused
from meshpeer.protocol.messages import Connect, Done

FIRST_PROBE_S, SLOWEST_PROBE_S, REMARK_AFTER_S = 0.02, 1.0, 15


def _status_of(http: h11.Connection, answer: bytes) -> int | None:
    """The status code of the answer to a request, or None if it is not HTTP."""
    http.receive_data(answer)
    try:
        response = http.next_event()
    except h11.RemoteProtocolError:
        return None
    return response.status_code if isinstance(response, h11.Response | h11.InformationalResponse) else None


class Replica(LeaseHooks):
    def __init__(self, service: "Service", label: str = "") -> None:
        self.label = label
        self.ready = self.was_ready = self.retiring = False
        self.load = 0  # requests in flight
        self.used_at = 0.0
        self.tunnels: set[Link] = set()
        self.terms: LeaseTerms | None = None
        self._service = service

    def excluded_hosts(self) -> Collection[str]:
        """So that one host's failure does not take them all."""
        return {each.terms.provider for each in self._service.replicas if each.terms}

    def on_attempt_start(self, terms: LeaseTerms) -> None:
        self.terms = terms
        self._service.replicas.append(self)

    def on_attempt_end(self) -> None:
        self.terms, self.ready = None, False
        self._service.replicas.remove(self)
        for link in self.tunnels:
            link.close()

    async def connect(self, data: bytes) -> Link:
        """Raises Refused if the data has reached no server."""
        if (terms := self.terms) is None:
            raise Refused("its lease has ended")
        try:
            link = await self._service.hosts.open(terms.provider)
        except LinkLost as error:
            raise Refused(str(error)) from None
        self.tunnels.add(link)
        try:
            await link.send(Connect(lease=terms.lease, data=data))
            await link.receive(Done)
        except BaseException:
            self.drop(link)
            raise
        return link

    def drop(self, link: Link) -> None:
        self.tunnels.discard(link)
        link.close()

    def set_ready(self, ready: bool) -> None:
        self.ready, self.was_ready = ready, self.was_ready or ready
        self._service.changed.notify_all()

    async def while_running(self, link: Link) -> None:
        live = self._service.live
        try:
            while True:
                await self._await_server()
                first = not self._service.ready
                self.set_ready(True)
                live.events.emit(
                    "ready", f"serving at {live.job.url}" if first else f"{self.label}ready", url=live.job.url
                )
                await self._service.changed.until(lambda: not self.ready)
        finally:
            self.set_ready(False)

    async def _await_server(self) -> None:
        wait_s, remark_at = FIRST_PROBE_S, trio.current_time() + REMARK_AFTER_S
        while problem := await self._probe():
            if trio.current_time() > remark_at:
                self._service.live.events.emit("waiting", f"{self.label}not ready yet: {problem}")
                remark_at += 20 * REMARK_AFTER_S
            await trio.sleep(wait_s := min(wait_s * 1.25, SLOWEST_PROBE_S))

    async def _probe(self) -> str | None:
        """Return why the replica is not ready, or None if it is."""
        spec, http = self._service.live.job.spec, h11.Connection(h11.CLIENT)
        request = b""
        if spec.ready:
            headers = [("Host", f"localhost:{spec.port}"), ("Connection", "close")]
            request = http.send(h11.Request(method="GET", target=spec.ready, headers=headers))
        try:
            with trio.move_on_after(limits.REPLY_S), ExitStack() as stack:
                link = await self.connect(request)
                stack.callback(self.drop, link)
                if not spec.ready:
                    return None
                answer = b""
                while len(answer) < 2**16 and (data := await receive_bytes(link)):
                    answer += data  # to its end, or the server would log a broken pipe
                status = _status_of(http, answer)
                if status and status < 400:
                    return None
                return f"{spec.ready} answers {status or 'with no HTTP'}"
        except PeerError as error:
            return str(error)
        return f"{spec.ready} does not answer"


class Service:
    def __init__(self, hosts: HostClient, live: LiveJob) -> None:
        self.hosts = hosts
        self.live = live
        self.replicas: list[Replica] = []  # those that have a lease
        self.changed = Notifier()
        self._load, self._load_seconds, self._counted_at = 0, 0.0, trio.current_time()

    @property
    def ready(self) -> list[Replica]:
        return [each for each in self.replicas if each.ready and not each.retiring]

    async def choose(self) -> Replica:
        """The least busy, and of those the one that has waited longest. It waits for one to be ready."""
        await self.changed.until(lambda: self.ready)
        chosen = min(self.ready, key=lambda each: (each.load, each.used_at))
        chosen.used_at = trio.current_time()
        return chosen

    def count(self, change: int = 0) -> float:
        """Enter requests that begin or end. Returns the seconds that all so far have spent in flight."""
        now = trio.current_time()
        self._load_seconds += self._load * (now - self._counted_at)
        self._load, self._counted_at = self._load + change, now
        return self._load_seconds
