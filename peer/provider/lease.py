"""One started lease: run the job, meter it, sign receipts, take payments. It outlives any one link."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import trio

from meshpeer.gpu.backend import Gpu, Gpus
from meshpeer.ledger.receipts import Deal, Tally, check_countersignature
from meshpeer.ledger.store import Ledger
from meshpeer.market.meter import Meter
from meshpeer.peer.bell import Bell, race
from meshpeer.peer.job_log import JobLog, OutputHashes
from meshpeer.peer.provider.policy import Policy
from meshpeer.peer.provider.stock import Stock
from meshpeer.peer.provider.till import Till
from meshpeer.peer.world import Running, Runtime, World, monotonic_ms
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, pack
from meshpeer.protocol.deals import Cause, Ending
from meshpeer.protocol.errors import FileError, MeshError, PeerFault
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import Payment
from meshpeer.protocol.signed import Signed, seal

log = logging.getLogger(__name__)

KEEP_OUTPUTS_S = 24 * 3600


@dataclass(frozen=True)
class Premises:
    """What all of a provider's leases share."""

    world: World
    policy: Policy
    ledger: Ledger
    stock: Stock
    gpus: Gpus
    runtime: Runtime
    till: Till | None

    def folder(self, deal: Deal) -> Path:
        return self.world.folder / "leases" / deal.lease


class Lease:
    def __init__(self, premises: Premises, deal: Deal, gpus: list[Gpu], job: Running, log: JobLog) -> None:
        self.deal = deal
        self.log = log
        self.changed = log.grown
        self.issued = self.paid = Tally.start(deal)
        self.unpaid: dict[int, tuple[Signed, Tally]] = {}  # credit bounds how many
        self.outputs = Manifest()
        self.released = trio.Event()
        policy = premises.policy
        # From the next whole millisecond, so that rounding never bills time that has not passed.
        self.meter = Meter(deal.limit_ms, policy.credit_ms, policy.hold_ms, since_ms=monotonic_ms() + 1)
        self._premises = premises
        self._gpus = gpus
        self._job = job
        self._hashes = OutputHashes()
        self._metered = Bell()
        self._cause: Cause | None = None
        self._exit_code = 255
        self._log_is_whole = True

    async def run(self) -> str:
        """Returns why the lease ended, once the buyer has let it go."""
        try:
            await race(self._wait_for_exit, self._keep_time)
        finally:
            self._premises.stock.release(self.deal.lease)
        await self._issue(await self._ending())
        with trio.move_on_after(KEEP_OUTPUTS_S):
            await self.released.wait()
        return self._cause or "exited"

    def stop(self, cause: Cause) -> None:
        """Billing ends now, and the job gets its grace for free."""
        if self.meter.state != "stopped":
            self._cause = cause
            self._job.signal("stop")
            self._set(self.meter.to("stopped", monotonic_ms()))

    async def take(self, payment: Payment) -> None:
        deal, till = self.deal, self._premises.till
        if till and deal.channel and payment.voucher:
            await till.confirm(deal, payment.voucher)
        if payment.sequence < self.paid.count:
            return  # sent again after a lost link
        if payment.sequence not in self.unpaid:
            raise PeerFault("a payment for a receipt that was never issued")
        receipt, tally = self.unpaid[payment.sequence]
        check_countersignature(deal, receipt, payment.countersignature)
        if till and deal.channel:
            if payment.voucher is None:
                raise PeerFault("a payment without a voucher")
            till.take(deal.channel, payment.voucher, tally.amount - self.paid.amount)
        self._premises.ledger.add_payment(tally, payment)
        self.paid = tally
        self.unpaid = {sequence: entry for sequence, entry in self.unpaid.items() if sequence >= tally.count}
        await self._premises.ledger.flush()
        self._set(self.meter.paid(tally.billed_ms))

    def _set(self, meter: Meter) -> None:
        self.meter = meter
        self._metered.ring()

    async def _wait_for_exit(self) -> None:
        try:
            self._exit_code = await self._job.wait(self._record)
        except MeshError as error:
            log.error("lease %s: %s", self.deal.lease, error)
            self._cause = "host_stopped"
        self._set(self.meter.to("stopped", monotonic_ms()))

    def _record(self, stream: int, data: bytes) -> None:
        if not self._log_is_whole:
            return
        try:
            if self._hashes.size + len(data) > limits.LOG_BYTES:
                raise FileError("the log is too long")
            self.log.append(stream, data)
        except FileError:
            self._log_is_whole = False
            self.stop("log_limit")
            self._cause = "log_limit"  # even if the job has just ended by itself
        else:
            self._hashes.add(stream, data)

    async def _keep_time(self) -> None:
        while due := self.meter.next_action():
            now_ms, (action_ms, action) = monotonic_ms(), due
            unbilled_ms = self.meter.billed_ms(now_ms) - self.issued.billed_ms
            running = self.meter.state == "running"
            if now_ms >= action_ms:
                self._act(action, now_ms)
            elif unbilled_ms >= (limits.RECEIPT_EVERY_MS if running else 1):
                with trio.CancelScope(shield=True):  # a receipt is never left half issued
                    await self._issue(None)
            else:
                wait_ms = min(
                    action_ms - now_ms, limits.RECEIPT_EVERY_MS - unbilled_ms if running else math.inf
                )
                with trio.move_on_after(wait_ms / 1000):
                    await self._metered.wait()
        await trio.sleep(limits.STOP_GRACE_S)
        self._job.signal("kill")
        await trio.sleep_forever()

    def _act(self, action: str, now_ms: int) -> None:
        if action == "freeze":
            self._job.signal("freeze")
            self._set(self.meter.to("frozen", now_ms))
        elif action == "thaw":
            self._job.signal("thaw")
            self._set(self.meter.to("running", now_ms))
        elif action == "limit":
            self.stop("timeout" if self.deal.limit_ms == self.deal.award.timeout_ms else "budget")
        else:
            self.stop("unpaid")

    async def _ending(self) -> Ending:
        problem = None
        try:
            self.outputs = await self._premises.world.files.scan(self._premises.folder(self.deal) / "output")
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
        )

    async def _issue(self, ending: Ending | None) -> None:
        world, ledger = self._premises.world, self._premises.ledger
        telemetry = await self._premises.gpus.read(self._gpus)
        receipt = self.issued.draft(self.meter.billed_ms(monotonic_ms()), telemetry, ending)
        signed = seal(world.mesh, world.identity, receipt)
        tally = self.issued.after(signed, receipt)
        ledger.add_receipt(tally, signed)
        await ledger.flush()
        self.issued = tally
        self.unpaid[receipt.sequence] = signed, tally
        self.changed.ring()
