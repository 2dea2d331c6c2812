"""A job's attempts, one after another, within one budget."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import trio

from meshpeer.ledger.chain import ChainDown
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.ledger.store import LeaseRow
from meshpeer.market.job_state import is_out_of_retries, uses_retry
from meshpeer.market.reputation import Fault
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import Interrupted, Job, LiveJob, Stopped
from meshpeer.peer.buyer.job.outcome import Outcome, judge
from meshpeer.peer.buyer.lease import BuyerLease, NeverStarted
from meshpeer.peer.buyer.payments.budget import unpromised
from meshpeer.peer.buyer.payments.refunds import Refunds
from meshpeer.peer.buyer.steps.award import Awarder
from meshpeer.peer.buyer.steps.checkpoints import Unrestored, starting_point, swap_snapshots
from meshpeer.peer.buyer.steps.reconnect import HostLost, OutOfReach, abandon
from meshpeer.peer.buyer.steps.verify import ChallengeFailed
from meshpeer.peer.discovery.service import Discovery
from meshpeer.peer.messaging.link import Link
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, PeerError, PeerFault, Refused, ServiceLevelMissed
from meshpeer.protocol.leases import Ending
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.text import counted, short_id

START_FAILURES = 32
EXCUSED = 100  # with one host and no chain, nothing ever shows that a failure is the host's
OUTAGE_S = 3600
AT_ONCE_MS = 5 * 60_000  # loading a large model and its data can take this long


@dataclass
class Tries:
    excluded: set[str] = field(default_factory=set)
    start_failures: int = 0
    repeats: int = 0  # false starts that count as retries
    excused: int = 0

    def count_start_failure(self, failure: str) -> None:
        self.start_failures += 1
        if self.start_failures == START_FAILURES:
            raise Stopped(
                "hosts", f"{START_FAILURES} hosts failed their check or never started; {failure}."
            ) from None


def _fault(error: PeerError, ending: Ending | None) -> Fault:
    if isinstance(error, PeerFault | ServiceLevelMissed):
        return "fraud" if isinstance(error, PeerFault) else "breach"
    return "stopped" if ending and ending.cause == "host_stopped" else "lost"


def _went_unpaid(ending: Ending | None) -> bool:
    """Whether the host stopped the job for lack of a payment or an extension from us."""
    return ending is not None and ending.cause in ("unpaid", "budget")


def failed_at_once(exit_code: int | None, billed_ms: int) -> bool:
    """In a way that a damaged checkpoint could explain. 126 and 127 mean that the command never ran."""
    return exit_code not in (None, 0, 126, 127) and billed_ms < AT_ONCE_MS


def try_earlier_snapshot(context: BuyerContext, live: LiveJob) -> bool:
    """For a resumed job that failed at once. Returns whether it is to start from the snapshot before."""
    job = live.job
    if job.fell_back:  # so the job itself is at fault
        return False
    if job.cancelling or not swap_snapshots(context, job):
        return False
    job.fell_back = True
    job.excused += 1
    job.transition("lose_host", "it failed at once, so its checkpoint may be damaged")
    live.path = None
    context.store.save(job)
    live.emit_event(
        "retrying", f"{job.reason}; going back a save, and starting again {starting_point(context, job)}"
    )
    return True


@contextmanager
def _attempting(live: LiveJob, terms: LeaseTerms) -> Iterator[None]:
    live.terms = terms
    live.workload.on_attempt_start(terms)
    try:
        yield
    finally:
        live.terms = None
        live.workload.on_attempt_end()


class Attempts:
    def __init__(self, context: BuyerContext, discovery: Discovery, refunds: Refunds | None) -> None:
        self._context, self._system = context, context.system
        self._ledger, self._funds = context.ledger, context.funds
        self._refunds = refunds
        self.awarder = Awarder(context, discovery)

    async def run(self, live: LiveJob) -> tuple[BuyerLease, Outcome]:
        """Run the job on one host after another until it has an outcome. The caller releases the lease."""
        tries = Tries()
        while True:
            if result := await self._attempt(live, tries):
                return result

    async def _attempt(self, live: LiveJob, tries: Tries) -> tuple[BuyerLease, Outcome] | None:
        """Run one lease. Returns None if the job is to go on to another."""
        job = live.job
        started_ms = None
        if unfinished := await self._lease_left_by_restart(live):
            link, terms, started_ms = None, unfinished.terms, unfinished.started_ms
        else:
            link, terms = await self._find_host(live, self._ledger.leases_of(job.id), tries.excluded)
        lease, ending = BuyerLease(self._context, live, terms), None
        began_ms = started_ms or self._system.clock.now_ms()
        was_restored = job.checkpoint_ms is not None and job.checkpoint_ms <= began_ms
        try:
            with _attempting(live, terms):
                ending = await (lease.begin(link) if link else lease.recover(began_ms))
            outcome = judge(live, ending, lease.terms, lease.billed_ms, unpromised(self._ledger, live))
        except ChallengeFailed as error:  # nothing ran, so it is no attempt: the next bid wins
            self._decline(terms, str(error))
            self._context.market.host_history.note(terms.provider, "fraud")
            failure = f"host {short_id(terms.provider)} was refused: {error}"
            tries.count_start_failure(failure)
            live.emit_event("retrying", failure)
        except NeverStarted:
            self._decline(terms, "the agent restarted")
        except ChainDown as error:
            if self._ledger.leases_of(job.id)[-1].started_ms is not None:
                raise
            self._decline(terms, str(error))
            await self._await_chain(live, error)
        except PeerError as error:
            await self._on_host_failure(live, lease, error, ending, tries)
        else:
            if ending.cause == "exited":  # one that we stopped proves nothing
                self._context.market.host_history.note(terms.provider, None, lease.billed_ms, job.spec.dir)
            if not (was_restored and await self._goes_back_a_save(live, lease, ending)):
                return lease, outcome
        return None

    async def _lease_left_by_restart(self, live: LiveJob) -> LeaseRow | None:
        """Return the job's open lease, if it had started when the agent stopped. Any other is given up."""
        attempts = self._ledger.leases_of(live.job.id)
        if live.workload.awarded or not attempts or attempts[-1].ended_ms is not None:
            return None
        last = attempts[-1]
        if last.started_ms is not None:
            return last
        self._ledger.decline_lease(last.terms.lease, self._system.clock.now_ms(), "the agent restarted")
        # Otherwise its host would wait for us, with half of our files.
        with trio.move_on_after(limits.DIAL_S if live.inputs or live.job.checkpoint_ms else 0):
            await abandon(self._context, last.terms, 0)
        return await self._lease_left_by_restart(live)

    def _decline(self, terms: LeaseTerms, reason: str) -> None:
        """End a lease in which nothing ran. It does not count as an attempt."""
        self._ledger.decline_lease(terms.lease, self._system.clock.now_ms(), reason)
        self.end_lease(terms, reason)

    async def _on_host_failure(
        self, live: LiveJob, lease: BuyerLease, error: PeerError, ending: Ending | None, tries: Tries
    ) -> None:
        await lease.release()
        excused = tries.excused < EXCUSED and await self._is_our_fault(lease, error, ending)
        tries.excused += excused
        # A link that was cut may be why the job went unpaid, and either side may have cut it.
        in_doubt = isinstance(error, Unrestored) or (lease.was_cut and _went_unpaid(ending))
        if not (excused or in_doubt):
            self._context.market.host_history.note(
                lease.terms.provider, _fault(error, ending), lease.billed_ms
            )
        await self._fail(live, lease.terms, error, tries, excused=excused)

    async def _goes_back_a_save(self, live: LiveJob, lease: BuyerLease, ending: Ending) -> bool:
        """If a resumed job failed at once, end its lease and queue it with the snapshot before."""
        if ending.cause != "exited" or lease.has_new_save or live.workload.traits.has_peer_nodes:
            return False
        if not (
            failed_at_once(ending.exit_code, lease.billed_ms) and try_earlier_snapshot(self._context, live)
        ):
            return False
        self.end_lease(lease.terms, "it failed at once from its checkpoint")
        await self._ledger.flush()
        await lease.release()
        await self.refund_prepayment(live, lease.terms)
        return True

    async def _is_our_fault(self, lease: BuyerLease, error: PeerError, ending: Ending | None) -> bool:
        """Whether the attempt ended because this agent was asleep, offline or out of disk."""
        if isinstance(error, PeerFault | HostLost):
            return False
        if isinstance(error, OutOfReach):
            return True
        late_start = isinstance(error, ServiceLevelMissed) and not lease.billed_ms
        if ending is None and (isinstance(error, LinkLost) or late_start):
            presence = self._context.market.presence
            await presence.is_offline(lease.terms.provider)
            return presence.was_absent_since(lease.heard_at)
        lease.note_absence()
        return lease.was_absent and (_went_unpaid(ending) or (ending is None and isinstance(error, Refused)))

    async def _await_chain(self, live: LiveJob, outage: ChainDown) -> None:
        """Holding no GPUs meanwhile."""
        assert self._funds
        live.job.transition("wait", f"waiting up to an hour for the chain. {outage}")
        live.emit_event("warning", live.job.reason)
        with live.interruptible(), trio.move_on_after(OUTAGE_S):
            while True:
                await trio.sleep(limits.SILENCE_S)
                with suppress(ChainDown):
                    await self._funds.channel_sync.refresh_all([])
                    return
        raise outage

    async def _fail(
        self, live: LiveJob, terms: LeaseTerms, error: PeerError, tries: Tries, *, excused: bool
    ) -> None:
        job, failure = live.job, f"host {short_id(terms.provider)} failed: {error}"
        attempts = self._ledger.leases_of(job.id)
        if excused:
            failure = f"host {short_id(terms.provider)} was lost while this agent was away: {error}"
            job.excused += attempts[-1].started_ms is not None
        self.end_lease(terms, str(error))
        if isinstance(error, LinkLost | ServiceLevelMissed):
            self._context.market.nursery.start_soon(abandon, self._context, terms)
        if job.cancelling:
            raise Interrupted("cancelled") from None
        if live.workload.traits.has_peer_nodes:  # all of them start again, or none
            raise Stopped("hosts", failure) from None
        if not excused:
            self._use_retry(job, attempts, failure, tries)
        self._requeue(live, failure)
        await self.refund_prepayment(live, terms)

    def _use_retry(self, job: Job, attempts: list[LeaseRow], failure: str, tries: Tries) -> None:
        """Raises Stopped if there is none left."""
        host, started = attempts[-1].terms.provider, attempts[-1].started_ms is not None
        if uses_retry(started=started, host_failed_before=host in tries.excluded, retries=job.spec.retries):
            tries.repeats += not started
            if is_out_of_retries(
                started=sum(row.started_ms is not None for row in attempts),
                excused=job.excused,
                counted_unstarted=tries.repeats,
                retries=job.spec.retries,
            ):
                raise Stopped(
                    "hosts", f"Gave up after {counted(len(attempts), 'attempt')}; {failure}."
                ) from None
        else:
            tries.count_start_failure(failure)
        tries.excluded.add(host)

    async def refund_prepayment(self, live: LiveJob, terms: LeaseTerms) -> None:
        if not (
            self._refunds
            and terms.channel
            and terms.scheme.prepayment
            and self._ledger.accounts[terms.channel].signed
        ):
            return
        with suppress(MeshError):  # it is tried again, and `channels` shows why
            await self._refunds.close(terms.channel, ending=terms.lease)
        account = self._ledger.accounts[terms.channel]
        if extra := account.spent - account.owed:
            fate = (
                "was claimed with no receipt"
                if account.claimed > account.owed
                else "counts as spent until it is back"
            )
            live.emit_event(
                "warning", f"{format_usdc(extra)} USDC of the prepayment {fate}. See `meshctl channels`."
            )

    def _requeue(self, live: LiveJob, failure: str) -> None:
        live.job.transition("lose_host", failure)
        live.path = None
        self._context.store.save(live.job)
        live.emit_event("retrying", f"{failure}; starting again {starting_point(self._context, live.job)}")

    async def require_secrets(self, live: LiveJob) -> None:
        await self._context.secrets.wait_for(live, self._context.store)

    def over_limit(self, live: LiveJob) -> set[str]:
        """The untried hosts at which the job may spend no more."""
        return self._funds.new_hosts_at(self._context.spend_limit(live.job.spec)) if self._funds else set()

    async def _find_host(
        self, live: LiveJob, attempts: list[LeaseRow], excluded: set[str]
    ) -> tuple[Link, LeaseTerms]:
        job = live.job
        if live.workload.awarded:
            (terms, link), live.workload.awarded = live.workload.awarded, None
        elif live.workload.traits.has_peer_nodes:
            raise Stopped("hosts", "its host did not start it")
        else:
            await self.require_secrets(live)
            self.awarder.require_money(live)
            with live.interruptible():
                terms, link = await self.awarder.find_host(
                    live, len(attempts), excluded | self.over_limit(live)
                )
        offer = terms.bid.offer
        gpus = f"{offer.count} x {offer.gpu.model}{' (simulated)' if offer.gpu.simulated else ''}"
        price = f"{format_usdc(offer.price)} USDC a GPU-hour"
        live.emit_event(
            "awarded",
            f"job {job.root} won {gpus} on {short_id(terms.provider)} at {price}",
            lease=terms.lease,
        )
        if not terms.bid.internet and terms.bid.runtime_kind.may_use_internet:
            live.emit_event("offline", "this host gives jobs no network")
        return link, terms

    def end_lease(self, terms: LeaseTerms, reason: str) -> None:
        self._ledger.end_lease(terms.lease, self._system.clock.now_ms(), reason)
        self._context.market.shortlister.release_hold(terms)
        if self._funds and terms.channel:
            self._funds.release(terms)
