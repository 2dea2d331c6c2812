"""Which hosts an auction asks. However many match, it is a bounded number."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from meshpeer.gpu.proof.plan import implausible, speed_of
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.market.auction import expected_cost, thin_out
from meshpeer.market.matching import Demand, Miss, match
from meshpeer.peer.buyer.host_history import HostHistory
from meshpeer.peer.buyer.steps.verify import Proofs
from meshpeer.peer.discovery.directory import Directory, Listing
from meshpeer.protocol.records import Offer, Record

ASKED_IN_ALL = 64
TRUSTED_ASKED = 8
BUSY_FOR_S = 30
REMEMBERED_DEMANDS = 32


class Fit(NamedTuple):
    record: Record
    price: int  # of its best offer, with that one's speed and count
    speed: int
    gpus: int
    miss: str | None = None
    too_expensive: int | None = None


@dataclass
class Shortlist:
    floors: list[tuple[float, str]] = field(
        default_factory=list
    )  # the least that each can cost, the best last
    turned_down: dict[str, str] = field(default_factory=dict)
    too_expensive: list[int] = field(default_factory=list)
    whole: bool = True  # no host that matches was left out


class Shortlister:
    def __init__(self, directory: Directory, host_history: HostHistory, proofs: Proofs) -> None:
        self._directory = directory
        self._host_history = host_history
        self._proofs = proofs
        self._fits: dict[Demand, dict[str, Fit]] = {}
        self._busy_until: dict[str, float] = {}
        self._held: dict[str, tuple[str, int]] = {}  # the host and GPUs of each of our leases

    def found_busy(self, peer: str) -> None:
        self._busy_until[peer] = trio.current_time() + BUSY_FOR_S

    def hold(self, terms: LeaseTerms) -> None:
        self._held[terms.lease] = terms.provider, terms.bid.offer.count

    def release_hold(self, terms: LeaseTerms) -> None:
        if self._held.pop(terms.lease, None):
            self._busy_until.pop(terms.provider, None)

    def _fit(self, demand: Demand, record: Record) -> Fit:
        offers = match(demand, record)
        if isinstance(offers, Miss):
            dear = match(Demand(demand.need), record)
            return Fit(
                record, 0, 0, 0, offers.reason, None if isinstance(dear, Miss) else min(o.price for o in dear)
            )
        doubts = [offer.price and implausible(offer.gpu, offer.benchmark) for offer in offers]
        if all(doubts):
            return Fit(record, 0, 0, 0, str(doubts[0]))
        best = min(offers, key=lambda offer: (offer.price + 1) / _speed(offer))
        return Fit(record, best.price, _speed(best), best.count)

    def _fits_of(self, demand: Demand, listings: Iterable[Listing]) -> dict[str, Fit]:
        """Matching is slow, and few records change from one auction to the next."""
        before, fits = self._fits.pop(demand, {}), {}
        for signed, record in listings:
            fit = before.get(signed.signer)
            fits[signed.signer] = fit if fit and fit.record is record else self._fit(demand, record)
        self._fits[demand] = fits
        if len(self._fits) > REMEMBERED_DEMANDS:
            del self._fits[next(iter(self._fits))]
        return fits

    def draw_up(
        self, demand: Demand, folder: str | None, excluded: Collection[str], attempt: int
    ) -> Shortlist:
        fits, listed = self._fits_of(demand, self._directory.selling()), Shortlist()
        failed, unreachable, seen = (
            self._proofs.failed_lately,
            self._directory.unreachable,
            self._host_history.of,
        )
        for peer, (_, price, speed, _, miss, too_expensive) in fits.items():
            if miss or (price and failed(peer)):
                listed.turned_down[peer] = miss or "failing a check of its GPUs"
                listed.too_expensive += [] if too_expensive is None else [too_expensive]
            elif peer in unreachable or peer in excluded:
                listed.floors.append((math.inf, peer))  # a last resort
            else:
                listed.floors.append((expected_cost(price, speed, seen(peer, folder), attempt), peer))
        listed.floors.sort()
        if len(listed.floors) > ASKED_IN_ALL:
            listed.floors, listed.whole = self._choose(listed.floors, fits, demand.need.count), False
        listed.floors.reverse()
        return listed

    def _choose(
        self, floors: list[tuple[float, str]], fits: dict[str, Fit], gpus: int
    ) -> list[tuple[float, str]]:
        """Records do not say who is free, and in a crowd the cheapest are the least likely to be."""
        now, held = trio.current_time(), Counter[str]()
        for peer, count in self._held.values():
            held[peer] += count
        self._busy_until = {peer: until for peer, until in self._busy_until.items() if until > now}
        full = {peer for peer, count in held.items() if peer in fits and count + gpus > fits[peer].gpus}
        full.update(self._busy_until)
        likely = [entry for entry in floors if entry[1] not in full and entry[0] < math.inf]
        standings = self._host_history.standings
        # Or a flood of cheap records could hide the hosts that we know.
        trusted = [e for e in likely if e[1] in standings and standings[e[1]].finished][:TRUSTED_ASKED]
        chosen = dict.fromkeys([*trusted, *thin_out(likely, ASKED_IN_ALL - len(trusted))])
        for entry in floors:
            if len(chosen) >= ASKED_IN_ALL:
                break
            chosen[entry] = None
        return sorted(chosen)


def _speed(offer: Offer) -> int:
    return speed_of(offer.gpu, offer.benchmark)
