from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from meshpeer.market.auction import Experience, expected_cost, winner
from meshpeer.market.meter import Meter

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
