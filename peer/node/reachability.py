"""Finding out whether this host can be called, and keeping places at relays if it cannot."""

import logging
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import trio

from meshpeer.peer.concurrency import race
from meshpeer.peer.discovery.directory import Listing, open_listing
from meshpeer.peer.discovery.probes import Answer, Probes, seen_at
from meshpeer.peer.discovery.service import Discovery
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.net.network import Libp2pNetwork
from meshpeer.protocol.addresses import is_public
from meshpeer.protocol.errors import PeerError
from meshpeer.protocol.records import Contact
from meshpeer.protocol.text import short_id

log = logging.getLogger(__name__)

RELAYS = 2
FIRST_PROBE_AGAIN_S = 5
PROBE_EVERY_S = 600
FIRST_RETRY_S = 0.5
LAST_RETRY_S = 60


class Reach:
    def __init__(self, system: System, network: Libp2pNetwork, discovery: Discovery, probes: Probes) -> None:
        self._system = system
        self._network = network
        self._discovery = discovery
        self._probes = probes
        self._own = network.own
        self._probed = False
        self._suggested: list[Listing] = []  # in a crowd, our own directory may hold no relay
        self._taken: set[str] = set()
        self._retry: dict[str, tuple[float, float]] = {}  # by relay: when to try again, and the wait

    async def run(self) -> None:
        await self._discovery.joined.wait()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._probe)
            for _ in range(RELAYS):
                nursery.start_soon(self._keep_a_relay)

    async def _probe(self) -> None:
        wait_s = FIRST_PROBE_AGAIN_S
        while True:
            listening = self._own.listening()
            answers = await self._probes.ask()
            self._own.problem = await self._network.misannounced(seen_at(answers))
            self._judge(answers)
            settled = len(answers) > 1 and (
                self._own.reachable is not False or len(self._own.relays) == RELAYS
            )
            with trio.move_on_after(PROBE_EVERY_S if settled else wait_s):
                await self._network.changed.until(partial(self._has_moved, listening))
            wait_s = min(2 * wait_s, PROBE_EVERY_S)

    def _has_moved(self, listening: object) -> bool:
        return self._own.listening() != listening

    def _judge(self, answers: list[Answer]) -> None:
        """Decide whether we are reachable. A majority of the distant peers decides, since any one may lie."""
        self._probed = True
        self._suggested = []
        for signed in (signed for answer in answers for signed in answer.probed.relays):
            with suppress(PeerError):
                self._suggested.append(open_listing(self._system.mesh, signed)[0])
        far = [answer.probed.reached for answer in answers if not answer.near]
        seen = Counter(seen_at(answers))
        reachable: bool | None
        if far:
            reachable = 2 * seen.total() > len(far)
        else:  # a lone relay has no peer to ask, so it goes by whether it was ever called
            reachable = self._network.acceptor.called_from_outside or self._own.reachable
        if reachable != self._own.reachable:
            log.info("this host %s be called from the internet", "can" if reachable else "cannot")
        addrs = [addr for addr, _ in seen.most_common(2)] if reachable else []
        self._own.found(reachable, addrs if far else None)

    @property
    def _needs_relays(self) -> bool:
        """Whether we need relays. Only IPv4 counts, since many buyers have no IPv6.

        A host with no public address does not wait for the first probe.
        """
        return not self._own.reachable_by_ipv4 and (
            self._probed or not any(map(is_public, self._own.direct()))
        )

    def _candidate(self) -> Contact | None:
        now = trio.current_time()
        known = [*self._suggested, *self._discovery.directory.relays()]
        contacts = {each.signed.signer: each.contact for each in known if each.record.relay}
        self._retry = {peer: retry for peer, retry in self._retry.items() if peer in contacts}
        free = [
            contact
            for peer, contact in contacts.items()
            if peer not in (*self._taken, self._system.identity.id)
            and self._retry.get(peer, (0, 0))[0] <= now
        ]
        # One that the operator named is less likely to be a trap.
        named = [contact for contact in free if self._network.gater.was_named(contact.peer)]
        return random.choice(named or free) if free else None

    async def _keep_a_relay(self) -> None:
        changed = self._network.changed
        while True:
            await changed.until(lambda: self._needs_relays)
            if (relay := self._candidate()) is None:
                due = (when for when, _ in self._retry.values() if when > trio.current_time())
                with trio.move_on_at(min(due, default=float("inf"))):
                    await race(changed.wait, self._discovery.directory.changed.wait)
                await trio.sleep(0.1)  # so that a burst of records is scanned once
                continue
            self._taken.add(relay.peer)
            began = trio.current_time()
            try:
                await race(
                    partial(self._network.hold_relay, relay),
                    partial(changed.until, lambda: self._own.reachable_by_ipv4),
                )
            except PeerError as error:
                self._own.relay_problem = f"{short_id(relay.peer)}: {error}"
            self._taken.remove(relay.peer)
            waited_s = (
                self._retry.get(relay.peer, (0, 0))[1] if trio.current_time() < began + LAST_RETRY_S else 0
            )
            wait_s = min(max(1.5 * waited_s, FIRST_RETRY_S), LAST_RETRY_S)
            self._retry[relay.peer] = trio.current_time() + wait_s, wait_s
