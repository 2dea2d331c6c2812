from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from meshpeer.gpu.catalogue import CARDS, simulate
from meshpeer.market.auction import Experience, expected_cost, winner
from meshpeer.market.meter import Meter
from meshpeer.market.outside import OutsidePrice, going_price
from meshpeer.market.pricing import PriceList
from meshpeer.market.subletting import Outlook, SubletTerms, why_lend, why_recall

hosts = st.dictionaries(
    st.text("abcdef", min_size=1), st.tuples(st.integers(0, 9), st.integers(0, 3), st.booleans())
)


@given(hosts)
def test_closing_early_never_misses_a_better_bid(market):
    costs = {peer: floor + markup for peer, (floor, markup, _) in market.items()}
    bids = {peer: costs[peer] for peer, (_, _, answered) in market.items() if answered}
    silent = {peer: floor for peer, (floor, _, answered) in market.items() if not answered}
    if best := winner(bids, silent):
        assert costs[best] == min(costs.values())
    else:
        assert not bids or min(silent.values()) < min(bids.values())


def test_failures_count_against_a_host_and_data_for_it():
    seen = [Experience(has_data=True), Experience(), Experience(0.98), Experience(0.5)]
    costs = [expected_cost(100, 10, experience) for experience in seen]
    assert costs == sorted(set(costs))


class Metering(RuleBasedStateMachine):
    """A host that acts when the meter says, against a buyer who pays when it likes."""

    @initialize(limit=st.integers(0, 250))
    def start(self, limit):
        self.meter = Meter(limit, timeout_ms=250, credit_ms=15, hold_ms=40, since_ms=0)
        self.now = self.worked = self.frozen_for = 0

    def act(self):
        while (due := self.meter.next_action()) and due[0] <= self.now:
            self.meter = self.meter.to(
                {"freeze": "frozen", "thaw": "running"}.get(due[1], "stopped"), self.now
            )

    @rule(ms=st.integers(1, 30))
    def time_passes(self, ms):
        for _ in range(ms):
            self.act()
            self.now += 1
            assert not (self.meter.paused and self.meter.state == "running")
            self.worked += self.meter.state == "running"
            self.frozen_for = self.frozen_for + 1 if self.meter.state == "frozen" else 0

    @rule(behind=st.integers(0, 20))
    def buyer_pays(self, behind):
        self.meter = self.meter.paid(self.meter.billed_ms(self.now) - behind)

    @rule(paused=st.booleans(), more=st.integers(0, 50))
    def buyer_pauses_or_extends(self, paused, more):
        self.meter = replace(self.meter, paused=paused, limit_ms=min(self.meter.limit_ms + more, 250))

    @invariant()
    def the_bill_is_the_work_and_stays_within_credit_and_limit(self):
        assert self.meter.billed_ms(self.now) == self.worked
        assert self.worked <= min(self.meter.limit_ms, self.meter.paid_ms + 15)
        assert self.frozen_for <= 40
        assert self.meter.frozen_ms <= 3 * 40 + self.worked


TestMetering = Metering.TestCase


_CENTS = st.integers(0, 10**9)


@given(prices=st.lists(_CENTS, max_size=5), floor=_CENTS, percent=st.integers(10, 400))
def test_no_feed_takes_a_price_below_the_floor_or_far_from_the_operators_own(prices, floor, percent):
    gpu = simulate(CARDS[0])
    feeds = [OutsidePrice(market=str(n), gpu=gpu, count=1, price=price) for n, price in enumerate(prices)]
    going = going_price(feeds, gpu, 2_000_000)
    assert going is None or 500_000 <= going <= 8_000_000
    pricing = PriceList(
        2_000_000, floor=floor, follow_percent=percent, going=((gpu, going),) if going else ()
    )
    assert pricing.price(gpu, 0, 1) >= max(floor, 1)


@given(st.builds(Outlook, _CENTS, st.none() | _CENTS, _CENTS, st.booleans(), st.integers(0, 10**7), _CENTS))
def test_a_gpu_never_has_cause_both_to_go_and_to_come_back_nor_either_within_its_term(now):
    terms = SubletTerms(("start",), ("stop",))
    causes = [why for why in (why_lend(terms, now), why_recall(terms, now)) if why]
    assert len(causes) <= (now.settled_ms >= terms.term_ms)
