"""One lease, from the buyer's side: fund it, start the job, pay each receipt, and collect the outputs."""

import json
import math
from contextlib import suppress
from dataclasses import replace

import trio

from meshpeer.ledger.receipts import LeaseTerms, ReceiptChain, countersign
from meshpeer.market.lease_state import LeaseState
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import Interrupted, LiveJob
from meshpeer.peer.buyer.payments.billing_clock import BillingClock
from meshpeer.peer.buyer.payments.spend_limits import SpendLimits
from meshpeer.peer.buyer.steps.checkpoints import CheckpointFetcher
from meshpeer.peer.buyer.steps.launch import Launch
from meshpeer.peer.buyer.steps.prepare import fund
from meshpeer.peer.buyer.steps.reconnect import abandon, redial
from meshpeer.peer.concurrency import race
from meshpeer.peer.job_log import OutputHashes
from meshpeer.peer.messaging.link import Link, Silence
from meshpeer.peer.transfer.folder_sync import receive_folder
from meshpeer.protocol import limits
from meshpeer.protocol.errors import (
    FileError,
    LinkLost,
    MeshError,
    PeerError,
    PeerFault,
    Refused,
    ServiceLevelMissed,
)
from meshpeer.protocol.leases import Ending
from meshpeer.protocol.log_frames import EVENT
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import (
    Done,
    Extend,
    Fetch,
    Folder,
    Heartbeat,
    Message,
    Output,
    Pause,
    Payment,
    ReceiptMessage,
    Release,
    Saved,
    Stop,
)
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.signed import Signed
from meshpeer.protocol.text import format_duration

RESUMES_WITHOUT_PROGRESS = 5
DISK_RETRY_S = 5
UNBILLED_S = 3600  # the longest with no time billed: hashing the largest outputs takes minutes


class NeverStarted(Refused):
    """The agent restarted between storing the start and sending it."""


class BuyerLease:
    """Its methods return the job's ending, or raise a PeerError where the host failed."""

    def __init__(self, context: BuyerContext, live: LiveJob, terms: LeaseTerms) -> None:
        self._context = context
        self._system = context.system
        self._live = live
        self._terms = terms
        self._funds = context.funds if terms.channel else None
        self._receipt_chain, self._payment = context.ledger.last_paid(terms)
        self._spend_limits = SpendLimits(context, live, terms)
        self._checkpoint_fetcher = CheckpointFetcher(context, live, terms)
        self._has_shown_life = False  # whether the job has shown life since the last receipt
        self._shown_life_ms = self._receipt_chain.billed_ms
        live.pause = live.own_pause = None
        self._hashes = OutputHashes()
        self._to_download = 0, 0
        self.was_absent = False  # we were, so a job that went unpaid or was dropped is our own fault
        self.heard_at = trio.current_time()
        self.was_cut = False
        self._host_restarting = False
        self._bill_due = trio.current_time() + UNBILLED_S
        self._last_link: Link | None = None
        self._state = LeaseState()

    @property
    def billed_ms(self) -> int:
        return self._receipt_chain.billed_ms

    @property
    def terms(self) -> LeaseTerms:
        """With its latest extension."""
        return self._spend_limits.terms

    @property
    def has_new_save(self) -> bool:
        return self._checkpoint_fetcher.has_new_save

    def note_absence(self) -> None:
        """Find out whether we have been asleep or offline since the host's last word."""
        if self._context.market.presence.was_absent_since(self.heard_at):
            self.was_absent = True
            self._bill_due = trio.current_time() + UNBILLED_S

    def _mark_start(self) -> None:
        now_ms = self._system.clock.now_ms()
        self._billing_clock = BillingClock(self._system.clock, now_ms, self._receipt_chain)
        self._context.ledger.start_lease(self._terms.lease, now_ms)

    async def begin(self, link: Link) -> Ending:
        """Take a lease that was just awarded through its steps: verify, fund, stage, start, pay, collect."""
        context, live, terms = self._context, self._live, self._terms
        live.path, began = link.stream.path, trio.current_time()
        try:
            with live.interruptible():
                if self._funds:
                    await context.market.proofs.demand(link, terms, live)
                    self._funds.draw(ReceiptChain.start(terms), context.lock_limit(live.job.spec))
                    await fund(self._funds, live, terms)
        except BaseException:
            link.close()
            raise
        self._state.advance("fund")
        launch = Launch(context, live, terms, self._state, self._mark_start)
        link = await launch.run(link)
        self._state.advance("run")
        context.timings.start.observe(trio.current_time() - began)
        self.heard_at = trio.current_time()
        self._bill_due = self.heard_at + UNBILLED_S
        self.was_cut = launch.was_cut
        try:
            with suppress(LinkLost, FileError):
                return await self._follow_job(link, resumed=launch.was_cut)
        except BaseException:
            link.close()
            raise
        link.close()
        return await self._reconnect()

    async def recover(self, started_ms: int) -> Ending:
        """Carry on after the agent's restart, from what is on disk."""
        self._state = LeaseState("ended" if self._receipt_chain.ending else "running")
        self._billing_clock = BillingClock(self._system.clock, started_ms, self._receipt_chain)
        ours = False

        def see(kind: int, data: bytes, end: int) -> None:
            nonlocal ours
            if kind == EVENT:
                ours = ours or json.loads(data).get("lease") == self._terms.lease
            elif ours:
                self._hashes.add(kind, data)
                self._live.workload.on_output(kind, data, end)

        await self._live.log.repair(see)
        if not ours:  # it was lost to a full disk
            self._live.emit_event("awarded", lease=self._terms.lease)
        self._live.emit_event(
            "resuming", "the agent restarted, and is taking the job up", lease=self._terms.lease
        )
        self._spend_limits.draw(self._receipt_chain)
        return await self._reconnect(restarted=True)

    @property
    def _progress(self) -> tuple[float, ...]:
        return self._receipt_chain.count, self._hashes.pieces, *self._to_download

    async def _reconnect(self, *, restarted: bool = False) -> Ending:
        fruitless, waited_s, self.was_cut = 0, 0, True
        self.was_absent |= restarted
        while True:
            before = self._progress
            least_s = limits.RESTART_S if self._host_restarting else 0
            link, started = await redial(
                self._context, self._live, self._receipt_chain, self._hashes.pieces, least_s
            )
            if not started:
                link.close()
                unspent = restarted and not (self._receipt_chain.count or self._terms.scheme.prepayment)
                raise (NeverStarted if unspent else Refused)("the lease is not running")
            try:
                self._host_restarting = False
                self.note_absence()
                if self._payment:  # it may have been lost with the link
                    await link.send(self._payment)
                return await self._follow_job(link, resumed=True)
            except LinkLost:
                link.close()
                fruitless = fruitless + 1 if before == self._progress else 0
                if fruitless >= RESUMES_WITHOUT_PROGRESS:
                    raise
            except FileError as error:  # the host keeps the job and its results meanwhile
                link.close()
                waited_s = waited_s + DISK_RETRY_S if before[:2] == self._progress[:2] else 0
                self.was_absent, self._bill_due = True, trio.current_time() + UNBILLED_S
                if self._receipt_chain.ending and waited_s * 1000 > limits.HOLD_MS:
                    job = self._live.job.id
                    advice = f"Its host keeps the outputs for 24 hours: `meshctl fetch {job} --out DIR`."
                    raise FileError(
                        f"The job ended, and its outputs cannot be stored. {error} {advice}"
                    ) from None
                if waited_s > limits.KEEP_OUTPUTS_S:
                    raise
                self._live.job.transition("hold", f"waiting for this machine's disk. {error}")
                with self._live.interruptible():
                    await trio.sleep(DISK_RETRY_S)

    async def _follow_job(self, link: Link, *, resumed: bool) -> Ending:
        self._live.path = link.stream.path
        self._set_state(frozen=False)
        if self._terms.scheme.prepayment:
            self._bill_due = trio.current_time() + UNBILLED_S
            if not self._live.prepared.is_set():
                paid = format_usdc(self._terms.scheme.prepayment)
                lasts = format_duration(self._terms.prepaid_ms)
                self._live.emit_event(
                    "prepaid", f"prepaid {paid} USDC, for {lasts}: the agent may go offline"
                )
        self._live.prepared.set()
        try:
            if self._state.phase == "running":
                await race(
                    lambda: self._follow(link),
                    lambda: self._send_controls(link, resumed),
                    self._checkpoint_fetcher.follow,
                    lambda: self._live.workload.while_running(link),
                )
            ending = self._receipt_chain.ending
            assert ending
            await self._checkpoint_fetcher.finish(ending.checkpoint)
            await self._live.workload.on_exit(ending)
            if ending.outputs:
                await self._collect(link, ending.outputs)
            elif self._terms.award.attempt and ending.cause == "exited":
                # An earlier attempt's outputs are not this one's.
                self._context.store.save_manifest(self._live.job.id, "outputs", Manifest())
        except (LinkLost, FileError):
            raise
        except MeshError:
            with trio.move_on_after(1), suppress(LinkLost):
                await link.send(Release())  # or the host would hold the job for a buyer who is not coming
            link.close()
            raise
        self._last_link = link
        self._state.advance("collect")
        return ending

    async def release(self) -> None:
        """Let the host delete its copy. Call this only when the result is stored for good."""
        self._state.advance("release")
        if link := self._last_link:
            with trio.move_on_after(1), suppress(LinkLost):
                await link.send(Release())
            self._context.market.nursery.start_soon(self._see_released, link)

    async def _see_released(self, link: Link) -> None:
        """Or a cut at this moment would leave the job's folder on the host for a day."""
        try:
            await link.receive(Done)
        except PeerError:
            link.close()
            await abandon(self._context, self._terms, 0)
        else:
            self._context.market.links.give_back(link)

    def _set_state(self, *, frozen: bool) -> None:
        job, pause = self._live.job, self._live.pause
        reason = "frozen by the host, and not billed" if frozen else None
        if pause:
            reason = f"paused {pause.reason}. {pause.advice}"
        if (job.state, job.reason) != ("paused" if reason else "running", reason):
            job.transition("hold" if reason else "run", reason)
            self._context.store.save(job)
            self._live.notify_changed()

    async def _send_controls(self, link: Link, resumed: bool) -> None:
        """Keep the host told of what the job may spend, until it is cancelled. A new link starts afresh."""
        live, spend_limits = self._live, self._spend_limits
        extension, paused = None, None if resumed else False
        while not live.job.cancelling:
            review_requests, was_held, news = live.review_requests, live.pause, list[Message]()
            await spend_limits.review(self._receipt_chain)
            if spend_limits.terms.extension and spend_limits.terms.extension != extension:
                news.append(Extend(extension=(extension := spend_limits.terms.extension)))
            if spend_limits.wants_pause != paused:
                news.append(Pause(paused=(paused := spend_limits.wants_pause)))
                self._billing_clock.pause(paused)
            if live.pause or was_held:
                self._set_state(frozen=False)
                self._bill_due = trio.current_time() + UNBILLED_S
            if news:
                await link.send(*news)
            if review_requests == live.review_requests:
                with trio.move_on_after(limits.RECEIPT_EVERY_MS / 1000):
                    await live.review_requested.wait()
        await self._pass_on_stop(link)

    async def _pass_on_stop(self, link: Link) -> None:
        self._billing_clock.stop()
        asked_at, heard = trio.current_time(), self._hashes.size
        await link.send(Stop())
        # A long log may still be on its way, and earns the time that it needs.
        asked_at += limits.saving_grace_s(self._receipt_chain.billed_ms)
        while (until := asked_at + limits.staging_s(self._hashes.size - heard, 0)) > trio.current_time():
            await trio.sleep_until(until)
        raise Interrupted("cancelled")

    async def _receive(self, link: Link) -> Output | ReceiptMessage | Saved | Heartbeat:
        young = self._receipt_chain.billed_ms < limits.YOUNG_MS
        with trio.move_on_after(
            limits.YOUNG_SILENCE_S if young else math.inf
        ) as self._checkpoint_fetcher.silence:
            message: Output | ReceiptMessage | Saved | Heartbeat
            message = await link.receive(Output, ReceiptMessage, Saved, Heartbeat, within_s=limits.SILENCE_S)
            return message
        raise Silence("the host went silent")

    async def _follow(self, link: Link) -> None:
        while not self._receipt_chain.ending:
            message = await self._receive(link)
            self.note_absence()
            self.heard_at = trio.current_time()
            if trio.current_time() > self._bill_due:
                raise PeerFault("an hour went by with no work billed")
            if isinstance(message, Output):
                if self._hashes.size + len(message.data) > limits.LOG_BYTES:
                    raise PeerFault("a log over the limit")
                self._live.record(message.stream, message.data)
                self._hashes.add(message.stream, message.data)
                self._live.workload.on_output(message.stream, message.data, self._live.log.file.size)
                self._bill_due += len(message.data) / limits.SLOWEST_BYTES_A_SECOND
                self._has_shown_life = True
            elif isinstance(message, Saved):
                self._has_shown_life |= self._checkpoint_fetcher.on_saved(message)
            elif isinstance(message, ReceiptMessage):
                billed_ms = self._receipt_chain.billed_ms
                await link.send(await self._pay(message.receipt))
                self._set_state(frozen=False)
                earned_s = 10 * (self._receipt_chain.billed_ms - billed_ms) / 1000
                self._bill_due = min(self._bill_due + earned_s, trio.current_time() + UNBILLED_S)
                if link.stream.stale and not self._receipt_chain.ending:
                    raise LinkLost("a direct path has opened")
            elif message.frozen:
                self._host_restarting = message.restarting
                self._set_state(frozen=True)

    def _check_stall(self, receipt_chain: ReceiptChain) -> None:
        """By billed time, so that a pause is no stall. The receipt that goes past the limit is not paid."""
        limit_ms = self._live.job.spec.stall_timeout_ms
        # A backlog comes after all of its log, and no save is reported while the one before it crosses.
        if (
            self._has_shown_life
            or self._billing_clock.is_well_past(receipt_chain.billed_ms)
            or self._checkpoint_fetcher.copying
        ):
            self._has_shown_life, self._shown_life_ms = False, receipt_chain.billed_ms
        elif (
            limit_ms
            and receipt_chain.billed_ms - self._shown_life_ms >= limit_ms
            and not receipt_chain.ending
        ):
            raise ServiceLevelMissed(
                f"the job stalled, with no output and no checkpoint for {format_duration(limit_ms)}"
            )

    async def _pay(self, receipt: Signed) -> Payment:
        ledger, funds = self._context.ledger, self._funds
        receipt_chain = replace(self._receipt_chain, terms=self._spend_limits.terms).accept(receipt)
        if (
            receipt_chain.ending
            and (receipt_chain.ending.stdout, receipt_chain.ending.stderr) != self._hashes.digests
        ):
            raise PeerFault("the logs are not those in the receipt")
        if receipt_chain.ending and receipt_chain.trials != self._hashes.verdicts:
            raise PeerFault("the trials are not those in the receipt")
        if receipt_chain.ending:  # once the last receipt is stored, the log is not sent again
            await self._live.log.file.sync()
        self._check_stall(receipt_chain)
        self._live.workload.check_receipt(receipt_chain.billed_ms)
        await self._billing_clock.wait_until_elapsed(receipt_chain.billed_ms)
        payment = Payment(
            sequence=receipt_chain.count - 1,
            countersignature=countersign(self._system.mesh, self._system.identity, receipt),
            voucher=await funds.voucher(self._terms, receipt_chain.amount - self._receipt_chain.amount)
            if funds
            else None,
        )
        ledger.add_receipt(receipt_chain, receipt, self._system.clock.now_ms())
        ledger.add_payment(receipt_chain, payment)
        ledger.books.enter(
            self._terms,
            self._terms.provider,
            self._system.clock.now_ms(),
            receipt_chain.billed_ms,
            receipt_chain.amount,
        )
        self._receipt_chain, self._payment = receipt_chain, payment
        if receipt_chain.ending:
            self._state.advance("end")
        self._spend_limits.draw(receipt_chain)
        self._billing_clock.paid(receipt_chain)
        await ledger.flush()
        self._live.request_review()
        return payment

    async def _collect(self, link: Link, expected: bytes) -> None:
        show = self._live.progress("downloaded")

        def progress(done: int, total: int) -> None:
            self._to_download = total, done // limits.MIB  # a file or a megabyte more is progress
            show(done, total)

        await link.send(Fetch())
        manifest = await receive_folder(
            link,
            self._system.files,
            await link.receive(Folder),
            self._context.results,
            durable=True,
            expected=expected,
            other_store=self._context.checkpoints(self._live.job.id)
            if self._live.job.checkpoint_ms
            else None,
            progress=progress,
        )
        self._context.store.save_manifest(self._live.job.id, "outputs", manifest)
        await link.send(Done())
