"""From a funded lease to a running job, across any cuts: deliver, send `Start`, hear `Started`."""

from collections.abc import Callable

import trio

from meshpeer.ledger.receipts import LeaseTerms, ReceiptChain
from meshpeer.market.lease_state import LeaseState
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import Interrupted, LiveJob
from meshpeer.peer.buyer.payments.billing_clock import JITTER_S
from meshpeer.peer.buyer.steps.prepare import deliver
from meshpeer.peer.buyer.steps.reconnect import abandon, redial
from meshpeer.peer.messaging.link import Link, Silence
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, PeerError, ServiceLevelMissed
from meshpeer.protocol.leases import Voucher
from meshpeer.protocol.messages import Start, Started
from meshpeer.protocol.text import format_duration

LONGEST_REDIAL_S = limits.RETURN_S - 10


class Launch:
    def __init__(
        self,
        context: BuyerContext,
        live: LiveJob,
        terms: LeaseTerms,
        state: LeaseState,
        mark_start: Callable[[], None],
    ) -> None:
        self.was_cut = False
        self._context, self._live, self._terms, self._mark_start = context, live, terms, mark_start
        self._prepayment: Voucher | None = None
        self._state = state

    @property
    def _start_is_stored(self) -> bool:
        """It is stored before it is sent, so that a crash of ours does not orphan a running job."""
        return self._state.phase in ("starting", "due")

    @property
    def _may_be_running(self) -> bool:
        return self._state.phase == "due"

    async def run(self, link: Link) -> Link:
        """Returns the link on which the host said that the job has started."""
        began, job, inputs = trio.current_time(), self._live.job, self._live.inputs
        size = (inputs.size if inputs else 0) + (job.checkpoint_bytes or 0)
        pull_s = limits.PULL_S if self._terms.bid.runtime_kind.needs_image else 0
        pull_s += limits.DOWNLOAD_S if job.spec.inputs else 0
        # Or a host could string us along, with new deadlines at each return.
        latest = began + pull_s + limits.staging_s(size, 0) + limits.RETURNS_S
        for _ in range(limits.RETURNS):
            try:
                await self._start(link)
                return link
            except BaseException as error:
                link.close()
                if not isinstance(error, LinkLost):
                    if isinstance(error, PeerError) or not self._may_be_running:
                        self._undo_start()
                    raise
                if not self._start_is_stored and (
                    trio.current_time() > latest or not (inputs or job.checkpoint_ms)
                ):
                    raise
                cut, self.was_cut = error, True
            try:
                # For as long as it would take to send the same files elsewhere.
                worth_s = min(trio.current_time() - began, LONGEST_REDIAL_S)
                link, started = await redial(
                    self._context, self._live, ReceiptChain.start(self._terms), 0, worth_s
                )
            except PeerError:
                if self._may_be_running:
                    raise
                self._undo_start()
                raise cut from None
            if started and self._start_is_stored:
                return link
            if not self._prepayment:  # which counts as spent, whatever the host says
                self._undo_start()
            if trio.current_time() > latest:
                break
            self._live.path = link.stream.path
            self._live.emit_event("resuming", "the link to the host was cut; sending what it still lacks")
        link.close()
        raise cut

    def _undo_start(self) -> None:
        if self._start_is_stored:
            self._context.ledger.start_lease(self._terms.lease, None)
            self._state.advance("undo_start")

    async def _start(self, link: Link) -> None:
        context, terms, spec = self._context, self._terms, self._live.job.spec
        with self._live.interruptible():
            upload = await deliver(context, self._live, terms, link)
            await self._live.workload.wait_for_start(link)
        self._mark_start()  # stands in for the host's report, should a crash or a cut lose that
        self._state.advance("start")
        if upload is None:
            self._state.advance("confirm_files")
        if context.funds and terms.scheme.prepayment and not self._prepayment:
            self._prepayment = context.funds.prepay(terms)
        await context.ledger.flush()
        if upload and self._live.job.cancelling:
            raise Interrupted("cancelled")
        await link.send(
            Start(
                command=tuple(spec.command),
                env=spec.environment,
                prepayment=self._prepayment,
                layout=spec.layout,
            )
        )
        if upload:
            try:
                with self._live.interruptible():
                    await upload.confirm()
            except Interrupted:
                context.market.nursery.start_soon(abandon, context, terms, 0)  # the job may be starting
                raise
            self._mark_start()
            self._state.advance("confirm_files")
        try:
            await link.receive(Started, within_s=terms.bid.start_ms / 1000 + JITTER_S)
        except Silence:
            within = format_duration(terms.bid.start_ms)
            raise ServiceLevelMissed(f"it did not start the job within the {within} that it bid") from None
        self._mark_start()
