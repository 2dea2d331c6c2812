"""A job's attempts, one after another, within one budget."""

from contextlib import suppress

from meshpeer.ledger.receipts import Deal
from meshpeer.ledger.store import LeaseRow
from meshpeer.peer.buyer.desk import Desk
from meshpeer.peer.buyer.hiring import Hiring
from meshpeer.peer.buyer.jobs import Interrupted, LiveJob
from meshpeer.peer.buyer.outcome import Outcome, judge
from meshpeer.peer.buyer.proofs import Unproven
from meshpeer.peer.buyer.refunds import Refunds
from meshpeer.peer.buyer.rental import Rental
from meshpeer.peer.discovery import Discovery
from meshpeer.peer.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.errors import MeshError, PeerError
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.text import counted, short_id

UNPROVEN_HOSTS = 16


class Attempts:
    def __init__(self, desk: Desk, discovery: Discovery, refunds: Refunds | None) -> None:
        self._desk, self._world, self._ledger, self._funds = desk, desk.floor.world, desk.ledger, desk.funds
        self._refunds = refunds
        self._hiring = Hiring(desk, discovery)

    async def run(self, live: LiveJob) -> tuple[Rental, Outcome]:
        job, spec = live.job, live.job.spec
        shunned: set[str] = set()
        unproven = 0
        while True:
            attempts = self._ledger.leases_of(job.id)
            last = attempts[-1] if attempts and attempts[-1].ended_ms is None else None
            if last and last.started_ms is None:
                self._ledger.decline_lease(last.deal.lease, self._world.clock.now_ms(), "the agent restarted")
                continue
            link, deal = (None, last.deal) if last else await self._hire(live, attempts, shunned)
            rental = Rental(self._desk, live, deal)
            try:
                if link:
                    ending = await rental.begin(link)
                else:
                    assert last
                    assert last.started_ms
                    ending = await rental.take_up(last.started_ms)
                outcome = judge(live, ending)
            except Unproven as error:  # nothing ran, so it is no attempt: the next bid wins
                self._ledger.decline_lease(deal.lease, self._world.clock.now_ms(), str(error))
                failure, unproven = f"host {short_id(deal.provider)} was refused: {error}", unproven + 1
                if unproven == UNPROVEN_HOSTS:
                    raise MeshError(f"{unproven} hosts in a row failed their check; {failure}.") from None
                live.tell("retrying", failure)
            except PeerError as error:
                await rental.release()
                self._desk.floor.experiences.note(deal.provider, finished=False, folder=None)
                self.end_lease(deal, str(error))
                shunned.add(deal.provider)
                failure = f"host {short_id(deal.provider)} failed: {error}"
                if job.cancelling:
                    raise Interrupted("cancelled") from None
                if (tried := deal.award.attempt + 1) > spec.retries:
                    raise MeshError(f"Gave up after {counted(tried, 'attempt')}; {failure}.") from None
                self._requeue(live, failure)
                await self.refund_prepayment(live, deal)
            else:
                if ending.cause == "exited":  # one that we stopped proves nothing
                    self._desk.floor.experiences.note(deal.provider, finished=True, folder=spec.dir)
                return rental, outcome

    async def refund_prepayment(self, live: LiveJob, deal: Deal) -> None:
        if not (
            self._refunds
            and deal.channel
            and deal.award.prepay
            and self._ledger.accounts[deal.channel].signed
        ):
            return
        with suppress(MeshError):  # it is tried again, and `channels` shows why
            await self._refunds.close(deal.channel, ending=deal.lease)
        account = self._ledger.accounts[deal.channel]
        if extra := account.spent - account.owed:
            fate = (
                "was claimed with no receipt"
                if account.claimed > account.owed
                else "counts as spent until it is back"
            )
            live.tell(
                "warning", f"{format_usdc(extra)} USDC of the prepayment {fate}. See `meshctl channels`."
            )

    def _requeue(self, live: LiveJob, failure: str) -> None:
        live.job.state, live.job.reason = "queued", failure
        self._desk.store.save(live.job)
        live.tell("retrying", f"{failure}; starting again")

    async def _hire(self, live: LiveJob, attempts: list[LeaseRow], shunned: set[str]) -> tuple[Link, Deal]:
        job, budget = live.job, live.job.spec.budget
        if job.has_secrets and not job.spec.has_secrets:
            raise MeshError("The agent restarted, and secrets are never stored. Submit the job again.")
        left = (limits.AMOUNT if budget is None else budget) - sum(attempt.cost for attempt in attempts)
        if budget and left <= 0:
            how = (
                "is prepaid to hosts that failed"
                if job.spec.prepay_ms
                else "went on attempts that hosts failed"
            )
            raise MeshError(f"The budget of {format_usdc(budget)} USDC {how}.")
        if self._funds:
            shunned = shunned | self._funds.new_hosts_at(self._desk.new_host_limit(job.spec))
        with live.interruptible():
            deal, link = await self._hiring.hire(live, len(attempts), left, shunned)
        offer = deal.bid.offer
        gpus = f"{offer.count} x {offer.gpu.model}{' (simulated)' if offer.gpu.simulated else ''}"
        price = f"{format_usdc(offer.price)} USDC a GPU-hour"
        live.tell(
            "awarded", f"job {job.id} won {gpus} on {short_id(deal.provider)} at {price}", lease=deal.lease
        )
        if not deal.bid.internet:
            live.tell("offline", "this host gives jobs no network")
        return link, deal

    def end_lease(self, deal: Deal, reason: str) -> None:
        self._ledger.end_lease(deal.lease, self._world.clock.now_ms(), reason)
        if self._funds and deal.channel:
            self._funds.release(deal)
