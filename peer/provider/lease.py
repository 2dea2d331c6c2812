"""One started lease: run the job, meter it, sign receipts, take payments. It outlives any one link."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.ledger.receipts import Deal, Tally, check_countersignature
from meshpeer.ledger.store import Ledger
from meshpeer.market.meter import Meter
from meshpeer.peer.concurrency import Bell, race
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.runtime import Running
from meshpeer.peer.job_log import PIECE_BYTES, JobLog, OutputHashes
from meshpeer.peer.provider.context import Premises
from meshpeer.peer.provider.files.checkpoints import Checkpoints
from meshpeer.peer.provider.files.workspace import Workspace
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, pack, unpack
from meshpeer.protocol.deals import Cause, Ending, Kept, Receipt
from meshpeer.protocol.errors import FileError, MeshError, PeerFault
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import Payment
from meshpeer.protocol.signed import Signed, seal
from meshpeer.protocol.text import format_bytes

log = logging.getLogger(__name__)

MOVING = "host_stopped", "gpu_failed"  # after these, the job goes on at another host
UNATTENDED_RECEIPTS, UNATTENDED_EVERY_MS = 12, 60_000


def standing(ledger: Ledger, deal: Deal) -> tuple[Tally, Tally, dict[int, tuple[Signed, Tally]]]:
    """What was paid, what was issued, and the receipts between them, in order."""
    issued = paid = ledger.last_paid(deal)[0]
    unpaid = {}
    for signed in ledger.receipts_from(deal.lease, paid.count):
        issued = issued.after(signed, unpack(Receipt, signed.body))
        unpaid[issued.count - 1] = signed, issued
    return paid, issued, unpaid


class Lease:
    def __init__(
        self,
        premises: Premises,
        deal: Deal,
        gpus: list[Gpu],
        job: Running | None,
        log: JobLog,
        workspace: Workspace,
    ) -> None:
        """It goes on from whatever the ledger holds. Without a job, that includes the last receipt."""
        self.deal = deal
        self.log = log
        self.job = job
        self.workspace = workspace
        self.changed = log.grown
        self.paid, self.issued, self.unpaid = standing(premises.ledger, deal)
        self.outputs = Manifest()
        disk_bytes = premises.runtime_of(deal).disk_bytes(deal.bid.offer.count)
        self.checkpoints = Checkpoints(workspace, disk_bytes, self.changed.ring)
        self.released = trio.Event()
        self.gone = False
        self.settled = False  # nothing more is expected to be paid
        self.restarting = False
        self.meter = Meter(
            deal.limit_ms,
            deal.award.timeout_ms,
            min(premises.policy.credit_ms, deal.credit_ms),
            premises.policy.hold_ms,
            since_ms=self._now_ms() + 1,  # so that rounding never bills time that has not passed
            state="running" if job else "stopped",
            banked_ms=self.issued.billed_ms,
            paid_ms=max(self.paid.billed_ms, deal.prepaid_ms),
        )
        self._premises = premises
        self._gpus = gpus
        self._hashes = OutputHashes()
        self._log_bytes = min(limits.LOG_BYTES, disk_bytes // 10)
        self._metered = Bell()
        self._cause: Cause | None = None
        self._detail: str | None = None
        self._exit_code = 255
        self._killed = False
        self._log_is_whole = True

    def _now_ms(self) -> int:
        """The meter's clock, which stands still while the job cannot be seen."""
        return monotonic_ms() - (self.job.unseen_ms if self.job else 0)

    @property
    def _takes_snapshots(self) -> bool:
        return not self.deal.award.outright and self.deal.award.role != "trials"

    @property
    def _wants_last_save(self) -> bool:
        """Not if the buyer has left, nor from a failed GPU, whose numbers may be wrong."""
        return self._takes_snapshots and not self.released.is_set() and self._cause != "gpu_failed"

    async def run(self, left_unpaid: Callable[[int], None]) -> str:
        """Returns why the lease ended, once the buyer has let it go."""
        if self.job:
            await race(self._wait_for_exit, self._keep_time, self._copy_checkpoints)
            await self._premises.take_back(self.deal, self._gpus, self.fail)
            if self._wants_last_save and (self._cause or self._exit_code):
                await self.checkpoints.after_end(self._exit_code, killed=self._killed)
            await self._issue(await self._ending())
            self._premises.runtime_of(self.deal).release(self.deal.lease)
            hidden = self.job.unseen_ms > self.meter.banked_ms + self.meter.credit_ms
            if hidden and self.deal.bid.runtime == "container":  # a lost tab is not the buyer's doing
                left_unpaid(self.job.unseen_ms)
        if self.issued.amount > self.deal.award.prepay:
            with trio.move_on_after(limits.REPLY_S):
                await self.released.wait()
        self.settled = True
        if self.issued.amount > max(self.paid.amount, self.deal.award.prepay):
            left_unpaid(self.meter.hold_ms if self._cause == "unpaid" else self.meter.credit_ms)
        else:  # or else the channel must stay, for the buyer to pay the rest and get its outputs
            self._premises.finish(self.deal)
        if self._cause != "unpaid" and self.meter.frozen_ms > self.meter.banked_ms + self.meter.credit_ms:
            left_unpaid(self.meter.frozen_ms // 2)  # an honest job that met its budget should not be shut out
        with trio.move_on_after(limits.KEEP_OUTPUTS_S):
            await self.released.wait()
        assert self.issued.ending
        return self.issued.ending.cause

    def stop(self, cause: Cause, detail: str | None = None) -> None:
        """Billing ends now, and the job gets its grace for free."""
        if self.meter.state != "stopped":
            self._cause, self._detail = cause, detail
            self._set(self.meter.to("stopped", self._now_ms()))

    async def until_ended(self) -> None:
        await self.changed.until(lambda: self.issued.ending or self.gone)

    def pause(self, paused: bool) -> None:
        self._set(replace(self.meter, paused=paused))

    async def extend(self, extension: Signed) -> None:
        self.deal = self.deal.extended(extension)
        self.paid = replace(self.paid, deal=self.deal)
        self._premises.ledger.extend_lease(self.deal)
        await self._premises.ledger.flush()
        self._set(replace(self.meter, limit_ms=self.deal.limit_ms))

    def fail(self, fault: str) -> None:
        """A job that crashes just before its GPU's fault is noticed was also failed by the host."""
        if self._cause is None and self._exit_code != 0:
            self.stop("gpu_failed")
            self._cause, self._detail = "gpu_failed", fault

    def suspend(self) -> None:
        """Freeze the job for the provider's restart, and tell the buyer to wait."""
        self.restarting = True
        if self.meter.state == "running":
            self._act("freeze", self._now_ms())
        self.changed.ring()

    def _signal(self, what: Literal["freeze", "thaw", "stop", "kill"]) -> None:
        if self.job:
            self.job.signal(what)
            self.checkpoints.set_running(what != "freeze")

    async def take(self, payment: Payment) -> None:
        deal, till = self.deal, self._premises.till
        if payment.sequence < self.paid.count:
            return  # sent again after a lost link
        if payment.sequence not in self.unpaid:
            raise PeerFault("a payment for a receipt that was never issued")
        receipt, tally = self.unpaid[payment.sequence]
        check_countersignature(deal, receipt, payment.countersignature)
        if till and deal.channel:
            if payment.voucher is None:
                raise PeerFault("a payment without a voucher")
            await till.confirm(deal, payment.voucher)  # last, since it may read the chain
            if payment.sequence < self.paid.count:
                return  # a newer link brought it meanwhile
            owed = (
                tally.amount
                if deal.award.prepay
                else till.account(deal).owed + tally.amount - self.paid.amount
            )
            till.take(deal, payment.voucher, owed)
        self._premises.ledger.add_payment(tally, payment)
        for sequence in range(self.paid.count, tally.count):
            del self.unpaid[sequence]
        self.paid = replace(tally, deal=self.deal)
        self._book(self.issued)
        await self._premises.ledger.flush()
        self._set(self.meter.paid(tally.billed_ms))

    def _book(self, issued: Tally) -> None:
        deal, premises = self.deal, self._premises
        billed_ms, amount = self.paid.billed_ms, self.paid.amount
        if deal.award.outright:  # its price was entered at the sale
            billed_ms = issued.billed_ms
        elif deal.award.prepay and premises.till:
            billed_ms, amount = issued.billed_ms, premises.till.charge(deal, issued.amount)
        premises.ledger.books.enter(deal, deal.customer, premises.world.clock.now_ms(), billed_ms, amount)

    def _set(self, meter: Meter) -> None:
        self.meter = meter
        self._metered.ring()

    async def _wait_for_exit(self) -> None:
        try:
            assert self.job
            self._exit_code, cause, detail = await self.job.wait(self._record)
            if cause != "exited" and self._cause is None:
                self._cause, self._detail = cause, detail
        except MeshError as error:
            log.error("lease %s: %s", self.deal.lease, error)
            self._cause = "host_stopped"
        self._set(self.meter.to("stopped", self._now_ms()))

    def _record(self, stream: int, data: bytes) -> None:
        """In pieces that cross a slow link well within a heartbeat."""
        for at in range(0, len(data), PIECE_BYTES):
            self._record_piece(stream, data[at : at + PIECE_BYTES])

    def _record_piece(self, stream: int, data: bytes) -> None:
        if not self._log_is_whole:
            return
        try:
            if over := self._hashes.size + len(data) > self._log_bytes:
                raise FileError(f"over {format_bytes(self._log_bytes)}")
            self.log.append(stream, data)
        except FileError as error:
            self._log_is_whole = False
            cause: Cause = "log_limit" if over else "host_stopped"  # a full disk is the host's failure
            self.stop(cause)
            self._cause, self._detail = cause, str(error)  # even if the job has just ended by itself
        else:
            self._hashes.add(stream, data)

    async def _keep_time(self) -> None:
        while due := self.meter.next_action():
            now_ms, (action_ms, action) = self._now_ms(), due
            unbilled_ms = self.meter.billed_ms(now_ms) - self.issued.billed_ms
            running = self.meter.state == "running"
            action_ms = now_ms + self.meter.hold_ms if self.restarting else action_ms
            # Receipts pile up while a prepaid job's buyer is away.
            every_ms = (
                limits.RECEIPT_EVERY_MS if len(self.unpaid) < UNATTENDED_RECEIPTS else UNATTENDED_EVERY_MS
            )
            if now_ms >= action_ms:
                self._act(action, now_ms)
            elif unbilled_ms >= (every_ms if running else 1):
                with trio.CancelScope(shield=True):  # a receipt is never left half issued
                    await self._issue(None)
            else:
                wait_ms = min(action_ms - now_ms, every_ms - unbilled_ms if running else math.inf)
                with trio.move_on_after(wait_ms / 1000):
                    await self._metered.wait()
        await self._bring_down()
        await trio.sleep_forever()

    async def _bring_down(self) -> None:
        if self._wants_last_save:
            await self.checkpoints.before_stop(partial(self._signal, "thaw"))
        self._signal("stop")
        grace_ends = trio.current_time() + limits.STOP_GRACE_S
        extra_s = limits.saving_grace_s(min(self.meter.paid_ms, self.meter.banked_ms))
        with trio.move_on_at(grace_ends + extra_s):
            while True:
                is_saving = self._wants_last_save and await self.checkpoints.being_written()
                if trio.current_time() >= grace_ends and not is_saving:
                    break
                await trio.sleep(0.2)
        self._killed = True
        self._signal("kill")

    async def _copy_checkpoints(self) -> None:
        """Not once the job is being stopped: a file that is closed then may have been cut short."""
        if self._takes_snapshots:
            await race(
                self.checkpoints.watch, partial(self._metered.until, lambda: self.meter.state == "stopped")
            )
        await trio.sleep_forever()

    def _act(self, action: str, now_ms: int) -> None:
        if action == "freeze":
            self._signal("freeze")
            self._set(self.meter.to("frozen", now_ms))
        elif action == "thaw":
            self._signal("thaw")
            self._set(self.meter.to("running", now_ms))
        elif action == "timeout":
            self.stop("timeout")
        else:
            self.stop("budget" if self.meter.banked_ms == self.meter.limit_ms else "unpaid")

    async def _collect(self) -> tuple[Kept, ...]:
        """Find the job's outputs, and set its other files apart."""
        workspace, succeeded = self.workspace, not (self._cause or self._exit_code)
        if self.deal.award.role == "trials" or self.released.is_set():
            return ()
        self.outputs, changes = await workspace.collect(succeeded=succeeded, moving=self._cause in MOVING)
        with suppress(FileError):  # the outputs do not depend on these
            if self.outputs.left_out:
                workspace.note_outputs(self.outputs)
            return () if self.deal.award.outright else await workspace.keep(changes, succeeded=succeeded)
        return ()

    async def _ending(self) -> Ending:
        problem, kept = None, tuple[Kept, ...]()
        try:
            kept = await self._collect()
        except FileError as error:
            problem = str(error)
        stdout, stderr = self._hashes.digests
        return Ending(
            cause=self._cause or "exited",
            exit_code=self._exit_code,
            stdout=stdout,
            stderr=stderr,
            outputs=digest(pack(self.outputs)) if self.outputs != Manifest() else None,
            problem=problem,
            detail=self._detail,
            checkpoint=self.checkpoints.news.digest if self._cause or self._exit_code else None,
            kept=kept,
        )

    async def _issue(self, ending: Ending | None) -> None:
        world, ledger = self._premises.world, self._premises.ledger
        telemetry = self._premises.stock.readings(self._gpus)
        receipt = self.issued.draft(
            self.meter.billed_ms(self._now_ms()), telemetry, ending, self._hashes.verdicts
        )
        signed = seal(world.mesh, world.identity, receipt)
        tally = self.issued.after(signed, receipt)
        ledger.add_receipt(tally, signed, world.clock.now_ms())
        if self.deal.award.prepay:
            self._book(tally)
        await ledger.flush()
        self.issued = tally
        self.unpaid[receipt.sequence] = signed, tally
        self.changed.ring()
