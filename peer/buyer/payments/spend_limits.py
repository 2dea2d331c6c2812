"""How much further a running lease may go: warnings, extensions, and pauses while money is found."""

from dataclasses import replace

from meshpeer.ledger.receipts import Deal, Tally
from meshpeer.market.meter import hold_ms
from meshpeer.peer.buyer.context import Desk
from meshpeer.peer.buyer.job.model import LiveJob
from meshpeer.peer.buyer.payments.budget import next_slice, unpromised
from meshpeer.protocol import limits
from meshpeer.protocol.deals import Extension
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.signed import seal
from meshpeer.protocol.text import format_duration

WARN_AT = 0.8


class Allowance:
    def __init__(self, desk: Desk, live: LiveJob, deal: Deal) -> None:
        self.deal = deal  # with its latest extension
        self.wants_pause = False  # the host pauses at the budget by itself
        self._desk = desk
        self._live = live
        self._funds = desk.funds if deal.channel else None
        self._budget: int | None = None
        self._spare = 0  # its share of what no lease has been promised
        self._warned = live.parent.warned if live.parent else set()

    def draw(self, tally: Tally) -> None:
        if self._funds:
            self._funds.draw(replace(tally, deal=self.deal), self._desk.lock_limit(self._live.job.spec))

    async def review(self, tally: Tally) -> None:
        """Leaves the reason for a pause, if there is one, in `live.held_back`."""
        if self._funds is None or tally.ending:
            return
        await self._follow_budget(tally)
        self.draw(tally)
        spent, lacking = self._mind_budget(tally), self._mind_trust() or self._mind_funds()
        self.wants_pause = bool(lacking) and tally.billed_ms + self.deal.margin_ms >= self.deal.prepaid_ms
        self._live.short = spent or (lacking if self.wants_pause else None)
        self.wants_pause |= bool(held_up := self._live.part.held_up())
        reason, advice = self._live.short or held_up or (None, None)
        if reason and not self._live.held_back:
            held = format_duration(hold_ms(limits.HOLD_MS, tally.billed_ms))
            self._live.tell("paused", f"paused {reason}. The host holds the job for {held}. {advice}")
        elif self._live.held_back and not reason:
            self._live.tell("resumed", "resumed")
        self._live.held_back = (reason, str(advice)) if reason else None

    def _warn(self, about: object, message: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            self._live.tell("warning", message)

    async def _follow_budget(self, tally: Tally) -> None:
        live, ledger, world, deal = self._live, self._desk.ledger, self._desk.floor.world, self.deal
        if live.job.spec.budget is None or (live.job.spec.budget == self._budget and not live.parent):
            return
        self._budget, free = live.job.spec.budget, unpromised(ledger, live)
        if (more := next_slice(ledger, live, free, deal, tally.amount)) > 0:
            extension, free = Extension(lease=deal.lease, max_cost=deal.max_cost + more), free - more
            self.deal = deal.extended(seal(world.mesh, world.identity, extension))
            ledger.extend_lease(self.deal)
            await ledger.flush()
        self._spare = max(free, 0) // self._sharers

    @property
    def _sharers(self) -> int:
        return sum(bool(each.deal) for each in self._live.parent.members) or 1 if self._live.parent else 1

    def _mind_budget(self, tally: Tally) -> tuple[str, str] | None:
        budget, deal = self._budget, replace(self.deal, max_cost=self.deal.max_cost + self._spare)
        if budget is None or deal.limit_ms == deal.award.timeout_ms:
            return None
        left_ms, advice = deal.limit_ms - tally.billed_ms, self._raising("--budget", budget)
        unspent = (deal.max_cost - tally.amount) * self._sharers
        near = unspent <= (1 - WARN_AT) * budget or left_ms <= 2 * limits.RECEIPT_EVERY_MS
        if near and (tally.count or not left_ms):
            left = f"lasts another {format_duration(left_ms)}" if left_ms else "is used up"
            self._warn(budget, f"the budget of {format_usdc(budget)} USDC {left}. {advice}")
        return None if left_ms else (f"at its budget of {format_usdc(budget)} USDC", advice)

    def _raising(self, option: str, now: int) -> str:
        return f"To go on: meshctl extend {self._live.job.root} {option} {format_usdc(2 * now)}"

    def _mind_trust(self) -> tuple[str, str] | None:
        funds, deal, limit = self._funds, self.deal, self._desk.spend_limit(self._live.job.spec)
        if not (funds and funds.is_new(deal.provider)):
            return None
        spent, advice = funds.spent_at(deal.provider), self._raising("--new-host-limit", limit)
        where = f"at the limit of {format_usdc(limit)} USDC for a host that has finished no job of yours"
        if self._budget and spent + funds.needs(deal, deal.limit_ms) + self._spare > limit:
            self._warn(("trust", limit, spent >= WARN_AT * limit), f"the job would pause {where}. {advice}")
        return (where, advice) if spent + funds.needs(deal, self.deal.margin_ms) > limit else None

    def _mind_funds(self) -> tuple[str, str] | None:
        if not (self._funds and (problem := self._funds.look_ahead(self.deal))):
            return None
        self._warn(problem[:20], f"the deposit lasts under 5 minutes, and cannot be topped up. {problem}")
        return (
            ("for lack of funds", problem)
            if self._funds.shortfall(self.deal, self.deal.margin_ms) > 0
            else None
        )
