"""Both parties go through the table, with messages that may be lost. The simulator runs the real drivers."""

from typing import get_args

import pytest
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from meshpeer.market.lease_state import TRANSITIONS, Event, LeaseState, Phase

STARTED = "running", "ended", "collected"


def when(buyer=None, host=None):
    def holds(self):
        return self.buyer.phase in (buyer or TRANSITIONS) and self.host.phase in (host or TRANSITIONS)

    return precondition(holds)


class BothParties(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.buyer, self.host = LeaseState(), LeaseState()
        self.start_is_on_its_way, self.starts = False, 0

    @when(buyer=["awarded"])
    @rule()
    def buyer_funds(self):
        self.buyer.advance("fund")

    @when(buyer=["staging", "starting", "due"], host=["awarded", "staging"])
    @rule()
    def buyer_sends_start(self):
        self.host.advance("fund")
        self.buyer.advance("start")
        self.start_is_on_its_way = True

    @when(buyer=["starting"])
    @rule()
    def buyer_hears_that_the_files_arrived(self):
        self.buyer.advance("confirm_files")

    @precondition(lambda self: self.start_is_on_its_way and self.host.phase == "staging")
    @rule()
    def host_starts(self):
        for event in ("start", "confirm_files", "run"):
            self.host.advance(event)
        self.start_is_on_its_way, self.starts = False, self.starts + 1

    @when(buyer=["starting", "due"], host=["staging", "running", "ended"])
    @rule()
    def buyer_redials_after_a_cut(self):
        self.start_is_on_its_way = False
        self.buyer.advance("undo_start" if self.host.phase == "staging" else "run")

    @when(host=["running"])
    @rule()
    def job_ends(self):
        self.host.advance("end")

    @when(buyer=["running", "ended"], host=["ended"])
    @rule()
    def buyer_pays_and_collects(self):
        self.buyer.advance("end" if self.buyer.phase == "running" else "collect")

    @rule()
    def one_side_lets_go_late(self):
        if self.buyer.phase == "collected":
            self.buyer.advance("release")
            self.host.advance("release")

    @invariant()
    def a_job_starts_once_and_only_after_its_buyer_has_stored_the_start(self):
        assert self.starts <= 1
        assert self.host.phase not in STARTED or self.buyer.phase not in ("awarded", "staging")
        assert self.buyer.phase not in STARTED or self.starts == 1


TestBothParties = BothParties.TestCase
TestBothParties.settings = settings(max_examples=50, stateful_step_count=30, derandomize=True, deadline=None)


@pytest.mark.parametrize("phase", get_args(Phase))
def test_any_lease_can_be_released_and_then_nothing_moves_it(phase):
    state = LeaseState(phase)
    if phase != "released":
        state.advance("release")
    for event in get_args(Event):
        with pytest.raises(ValueError, match="a lease that is released cannot"):
            state.advance(event)
