"""One attempt, from the buyer's side: start, pay each receipt, ride out cuts, collect."""

import json
import math
from contextlib import suppress
from dataclasses import replace

import trio

from meshpeer.ledger.receipts import Deal, Tally, countersign
from meshpeer.peer.buyer.context import Desk
from meshpeer.peer.buyer.job.model import Interrupted, LiveJob
from meshpeer.peer.buyer.payments.billing_clock import Stopwatch
from meshpeer.peer.buyer.payments.spend_limits import Allowance
from meshpeer.peer.buyer.steps.checkpoints import Copier
from meshpeer.peer.buyer.steps.launch import Launch
from meshpeer.peer.buyer.steps.prepare import prepare
from meshpeer.peer.buyer.steps.reconnect import abandon, redial
from meshpeer.peer.concurrency import race
from meshpeer.peer.job_log import OutputHashes
from meshpeer.peer.messaging.link import Link, Silence
from meshpeer.peer.transfer.folder_sync import receive_folder
from meshpeer.protocol import limits
from meshpeer.protocol.deals import Ending
from meshpeer.protocol.errors import Breach, FileError, LinkLost, MeshError, PeerError, PeerFault, Refused
from meshpeer.protocol.log_frames import EVENT
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import (
    Bill,
    Done,
    Extend,
    Fetch,
    Folder,
    Heartbeat,
    Message,
    Output,
    Pause,
    Payment,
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


class Rental:
    """Its methods return the job's ending, or raise a PeerError where the host failed."""

    def __init__(self, desk: Desk, live: LiveJob, deal: Deal) -> None:
        self._desk = desk
        self._world = desk.floor.world
        self._live = live
        self._deal = deal
        self._funds = desk.funds if deal.channel else None
        self._tally, self._payment = desk.ledger.last_paid(deal)
        self._allowance = Allowance(desk, live, deal)
        self._copier = Copier(desk, live, deal)
        self._stirred = False  # whether the job has shown life since the last receipt
        self._stirred_ms = self._tally.billed_ms
        live.held_back = live.short = None
        self._hashes = OutputHashes()
        self._to_download = 0, 0
        self.was_absent = False  # we were, so a job that went unpaid or was dropped is our own fault
        self.heard_at = trio.current_time()
        self.was_cut = False
        self._host_restarting = False
        self._bill_due = trio.current_time() + UNBILLED_S
        self._last_link: Link | None = None

    @property
    def billed_ms(self) -> int:
        return self._tally.billed_ms

    @property
    def deal(self) -> Deal:
        """With its latest extension."""
        return self._allowance.deal

    @property
    def has_new_save(self) -> bool:
        return self._copier.has_new_save

    def note_absence(self) -> None:
        """Find out whether we have been asleep or offline since the host's last word."""
        if self._desk.floor.presence.was_absent_since(self.heard_at):
            self.was_absent = True
            self._bill_due = trio.current_time() + UNBILLED_S

    def _mark_start(self) -> None:
        now_ms = self._world.clock.now_ms()
        self._watch = Stopwatch(self._world.clock, now_ms, self._tally)
        self._desk.ledger.start_lease(self._deal.lease, now_ms)

    async def begin(self, link: Link) -> Ending:
        self._live.path, began = link.stream.path, trio.current_time()
        try:
            with self._live.interruptible():
                await prepare(self._desk, self._live, self._deal, link)
        except BaseException:
            link.close()
            raise
        launch = Launch(self._desk, self._live, self._deal, self._mark_start)
        link = await launch.run(link)
        self._desk.timings.start.observe(trio.current_time() - began)
        self.heard_at = trio.current_time()
        self._bill_due = self.heard_at + UNBILLED_S
        self.was_cut = launch.was_cut
        try:
            with suppress(LinkLost, FileError):
                return await self._attend(link, resumed=launch.was_cut)
        except BaseException:
            link.close()
            raise
        link.close()
        return await self._ride_out()

    async def take_up(self, started_ms: int) -> Ending:
        """Carry on after the agent's restart, from what is on disk."""
        self._watch = Stopwatch(self._world.clock, started_ms, self._tally)
        ours = False

        def see(kind: int, data: bytes, end: int) -> None:
            nonlocal ours
            if kind == EVENT:
                ours = ours or json.loads(data).get("lease") == self._deal.lease
            elif ours:
                self._hashes.add(kind, data)
                self._live.part.hear(kind, data, end)

        await self._live.log.mend(see)
        if not ours:  # it was lost to a full disk
            self._live.tell("awarded", lease=self._deal.lease)
        self._live.tell("resuming", "the agent restarted, and is taking the job up", lease=self._deal.lease)
        self._allowance.draw(self._tally)
        return await self._ride_out(restarted=True)

    @property
    def _progress(self) -> tuple[float, ...]:
        return self._tally.count, self._hashes.pieces, *self._to_download

    async def _ride_out(self, *, restarted: bool = False) -> Ending:
        fruitless, waited_s, self.was_cut = 0, 0, True
        self.was_absent |= restarted
        while True:
            before = self._progress
            least_s = limits.RESTART_S if self._host_restarting else 0
            link, started = await redial(self._desk, self._live, self._tally, self._hashes.pieces, least_s)
            if not started:
                link.close()
                unspent = restarted and not (self._tally.count or self._deal.award.prepay)
                raise (NeverStarted if unspent else Refused)("the lease is not running")
            try:
                self._host_restarting = False
                self.note_absence()
                if self._payment:  # it may have been lost with the link
                    await link.send(self._payment)
                return await self._attend(link, resumed=True)
            except LinkLost:
                link.close()
                fruitless = fruitless + 1 if before == self._progress else 0
                if fruitless >= RESUMES_WITHOUT_PROGRESS:
                    raise
            except FileError as error:  # the host keeps the job and its results meanwhile
                link.close()
                waited_s = waited_s + DISK_RETRY_S if before[:2] == self._progress[:2] else 0
                self.was_absent, self._bill_due = True, trio.current_time() + UNBILLED_S
                if self._tally.ending and waited_s * 1000 > limits.HOLD_MS:
                    job = self._live.job.id
                    advice = f"Its host keeps the outputs for 24 hours: `meshctl fetch {job} --out DIR`."
                    raise FileError(
                        f"The job ended, and its outputs cannot be stored. {error} {advice}"
                    ) from None
                if waited_s > limits.KEEP_OUTPUTS_S:
                    raise
                self._live.job.state, self._live.job.reason = (
                    "paused",
                    f"waiting for this machine's disk. {error}",
                )
                with self._live.interruptible():
                    await trio.sleep(DISK_RETRY_S)

    async def _attend(self, link: Link, *, resumed: bool) -> Ending:
        self._live.path = link.stream.path
        self._set_state(frozen=False)
        if self._deal.award.prepay:
            self._bill_due = trio.current_time() + UNBILLED_S
            if not self._live.prepared.is_set():
                paid, lasts = format_usdc(self._deal.award.prepay), format_duration(self._deal.prepaid_ms)
                self._live.tell("prepaid", f"prepaid {paid} USDC, for {lasts}: the agent may go offline")
        self._live.prepared.set()
        try:
            if not self._tally.ending:
                await race(
                    lambda: self._follow(link),
                    lambda: self._steer(link, resumed),
                    self._copier.follow,
                    lambda: self._live.part.accompany(link),
                )
            ending = self._tally.ending
            assert ending
            await self._copier.finish(ending.checkpoint)
            await self._live.part.wind_up(ending)
            if ending.outputs:
                await self._collect(link, ending.outputs)
            elif self._deal.award.attempt and ending.cause == "exited":
                # An earlier attempt's outputs are not this one's.
                self._desk.store.save_manifest(self._live.job.id, "outputs", Manifest())
        except (LinkLost, FileError):
            raise
        except MeshError:
            with trio.move_on_after(1), suppress(LinkLost):
                await link.send(Release())  # or the host would hold the job for a buyer who is not coming
            link.close()
            raise
        self._last_link = link
        return ending

    async def release(self) -> None:
        """Let the host delete its copy. Call this only when the result is stored for good."""
        if link := self._last_link:
            with trio.move_on_after(1), suppress(LinkLost):
                await link.send(Release())
            self._desk.floor.nursery.start_soon(self._see_released, link)

    async def _see_released(self, link: Link) -> None:
        """Or a cut at this moment would leave the job's folder on the host for a day."""
        try:
            await link.receive(Done)
        except PeerError:
            link.close()
            await abandon(self._desk, self._deal, 0)
        else:
            self._desk.floor.links.give_back(link)

    def _set_state(self, *, frozen: bool) -> None:
        job, held_back = self._live.job, self._live.held_back
        reason = "frozen by the host, and not billed" if frozen else None
        if held_back:
            reason = "paused {}. {}".format(*held_back)
        if (job.state, job.reason) != ("paused" if reason else "running", reason):
            job.state, job.reason = "paused" if reason else "running", reason
            self._desk.store.save(job)
            self._live.stir()

    async def _steer(self, link: Link, resumed: bool) -> None:
        """Keep the host told of what the job may spend, until it is cancelled. A new link starts afresh."""
        live, allowance = self._live, self._allowance
        extension, paused = None, None if resumed else False
        while not live.job.cancelling:
            nudges, was_held, news = live.nudges, live.held_back, list[Message]()
            await allowance.review(self._tally)
            if allowance.deal.extension and allowance.deal.extension != extension:
                news.append(Extend(extension=(extension := allowance.deal.extension)))
            if allowance.wants_pause != paused:
                news.append(Pause(paused=(paused := allowance.wants_pause)))
                self._watch.pause(paused)
            if live.held_back or was_held:
                self._set_state(frozen=False)
                self._bill_due = trio.current_time() + UNBILLED_S
            if news:
                await link.send(*news)
            if nudges == live.nudges:
                with trio.move_on_after(limits.RECEIPT_EVERY_MS / 1000):
                    await live.nudged.wait()
        await self._pass_on_stop(link)

    async def _pass_on_stop(self, link: Link) -> None:
        self._watch.stop()
        asked_at, heard = trio.current_time(), self._hashes.size
        await link.send(Stop())
        # A long log may still be on its way, and earns the time that it needs.
        asked_at += limits.saving_grace_s(self._tally.billed_ms)
        while (until := asked_at + limits.staging_s(self._hashes.size - heard, 0)) > trio.current_time():
            await trio.sleep_until(until)
        raise Interrupted("cancelled")

    async def _hear(self, link: Link) -> Output | Bill | Saved | Heartbeat:
        young = self._tally.billed_ms < limits.YOUNG_MS
        with trio.move_on_after(limits.YOUNG_SILENCE_S if young else math.inf) as self._copier.silence:
            message: Output | Bill | Saved | Heartbeat
            message = await link.receive(Output, Bill, Saved, Heartbeat, within_s=limits.SILENCE_S)
            return message
        raise Silence("the host went silent")

    async def _follow(self, link: Link) -> None:
        while not self._tally.ending:
            message = await self._hear(link)
            self.note_absence()
            self.heard_at = trio.current_time()
            if trio.current_time() > self._bill_due:
                raise PeerFault("an hour went by with no work billed")
            if isinstance(message, Output):
                if self._hashes.size + len(message.data) > limits.LOG_BYTES:
                    raise PeerFault("a log over the limit")
                self._live.record(message.stream, message.data)
                self._hashes.add(message.stream, message.data)
                self._live.part.hear(message.stream, message.data, self._live.log.file.size)
                self._bill_due += len(message.data) / limits.SLOWEST_BYTES_A_SECOND
                self._stirred = True
            elif isinstance(message, Saved):
                self._stirred |= self._copier.hear(message)
            elif isinstance(message, Bill):
                billed_ms = self._tally.billed_ms
                await link.send(await self._pay(message.receipt))
                self._set_state(frozen=False)
                earned_s = 10 * (self._tally.billed_ms - billed_ms) / 1000
                self._bill_due = min(self._bill_due + earned_s, trio.current_time() + UNBILLED_S)
                if link.stream.stale and not self._tally.ending:
                    raise LinkLost("a direct path has opened")
            elif message.frozen:
                self._host_restarting = message.restarting
                self._set_state(frozen=True)

    def _mind_stall(self, tally: Tally) -> None:
        """By billed time, so that a pause is no stall. The receipt that goes past the limit is not paid."""
        limit_ms = self._live.job.spec.stall_timeout_ms
        # A backlog comes after all of its log, and no save is reported while the one before it crosses.
        if self._stirred or self._watch.is_well_past(tally.billed_ms) or self._copier.copying:
            self._stirred, self._stirred_ms = False, tally.billed_ms
        elif limit_ms and tally.billed_ms - self._stirred_ms >= limit_ms and not tally.ending:
            raise Breach(f"the job stalled, with no output and no checkpoint for {format_duration(limit_ms)}")

    async def _pay(self, receipt: Signed) -> Payment:
        ledger, funds = self._desk.ledger, self._funds
        tally = replace(self._tally, deal=self._allowance.deal).accept(receipt)
        if tally.ending and (tally.ending.stdout, tally.ending.stderr) != self._hashes.digests:
            raise PeerFault("the logs are not those in the receipt")
        if tally.ending and tally.trials != self._hashes.verdicts:
            raise PeerFault("the trials are not those in the receipt")
        if tally.ending:  # once the last receipt is stored, the log is not sent again
            await self._live.log.file.sync()
        self._mind_stall(tally)
        self._live.part.mind(tally.billed_ms)
        await self._watch.see_pass(tally.billed_ms)
        payment = Payment(
            sequence=tally.count - 1,
            countersignature=countersign(self._world.mesh, self._world.identity, receipt),
            voucher=await funds.voucher(self._deal, tally.amount - self._tally.amount) if funds else None,
        )
        ledger.add_receipt(tally, receipt, self._world.clock.now_ms())
        ledger.add_payment(tally, payment)
        ledger.books.enter(
            self._deal, self._deal.provider, self._world.clock.now_ms(), tally.billed_ms, tally.amount
        )
        self._tally, self._payment = tally, payment
        self._allowance.draw(tally)
        self._watch.paid(tally)
        await ledger.flush()
        self._live.nudge()
        return payment

    async def _collect(self, link: Link, expected: bytes) -> None:
        show = self._live.progress("downloaded")

        def progress(done: int, total: int) -> None:
            self._to_download = total, done // limits.MIB  # a file or a megabyte more is progress
            show(done, total)

        await link.send(Fetch())
        manifest = await receive_folder(
            link,
            self._world.files,
            await link.receive(Folder),
            self._desk.results,
            durable=True,
            expected=expected,
            other_store=self._desk.checkpoints(self._live.job.id) if self._live.job.checkpoint_ms else None,
            progress=progress,
        )
        self._desk.store.save_manifest(self._live.job.id, "outputs", manifest)
        await link.send(Done())
