"""Taking each of a provider's leases through its steps: reserve, stage, start, run, release."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.ledger.database import StoreFailure
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.market.lease_state import LeaseState
from meshpeer.peer.concurrency import Notifier, race
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.runtime import JOB_FOLDERS, Running, Task
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.provider.context import ProviderContext
from meshpeer.peer.provider.files.kept_files import KeptFiles
from meshpeer.peer.provider.files.workspace import Workspace
from meshpeer.peer.provider.lease import ProviderLease
from meshpeer.peer.provider.payments.credit import CreditControl
from meshpeer.peer.provider.running_lease import RunningLease, standing
from meshpeer.peer.provider.steps.bid import Bidding
from meshpeer.peer.provider.workloads.trials import Trials
from meshpeer.protocol import limits
from meshpeer.protocol.errors import MeshError, Refused
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.text import short_id

log = logging.getLogger(__name__)

FREE_STAGING_MS = 10 * 60_000  # an honest first try of a large image is often short

Stage = Callable[[ProviderLease, list[Gpu]], Awaitable[Task]]  # gets the job ready on its reserved GPUs


class LeaseDriver:
    """A lease enters at `start` or `recover`, and always leaves by `_release`."""

    nursery: trio.Nursery  # the provider's, once it runs

    def __init__(self, context: ProviderContext, bidding: Bidding, kept: KeptFiles) -> None:
        self.leases: dict[str, ProviderLease] = {}
        self.changed = Notifier()
        self.credit = CreditControl(context.channels, self.leases) if context.channels else None
        self.evicting = False
        self._context, self._system = context, context.system
        self._bidding, self._kept = bidding, kept

    def survives_restart(self, terms: LeaseTerms) -> bool:
        return self._context.runtime_of(terms).survives_restart and terms.award.traits.survives_restart

    async def start(self, terms: LeaseTerms, stage: Stage) -> ProviderLease | None:
        """Reserve the GPUs, stage the job and start it. Returns None if the GPUs are not free."""
        context, folder = self._context, self._context.folder(terms)
        gpus = context.inventory.reserve(terms.bid.offer, terms.lease)
        if gpus is None:
            return None
        self._bidding.answers["won"] += 1
        awarded_ms = monotonic_ms()
        lease = self.leases[terms.lease] = ProviderLease(terms, Workspace(self._system, folder))
        context.ledger.add_lease(terms, terms.buyer, self._system.clock.now_ms())
        try:
            for name in JOB_FOLDERS:
                self._system.files.make_folder(folder / name)
            context.runtime_of(terms).hold(terms.lease, gpus, folder)
            task = await stage(lease, gpus)
            await self.require_funds(lease)
            await self.require_healthy(task.gpus)
            running = await self._start_job(lease, task)
        except BaseException as error:
            self._bidding.note_unpaid(terms, monotonic_ms() - awarded_ms)
            with trio.CancelScope(shield=True):
                await context.release_gpus(terms, gpus)
                await self._release(lease, f"never started: {error}")
            raise
        self._run_in_background(lease, running, staged_ms=monotonic_ms() - awarded_ms)
        return lease

    async def require_funds(self, lease: ProviderLease) -> None:
        if self.credit and lease.terms.channel and lease.terms.scheme.has_agent:
            await self.credit.require_funds(lease.terms)
        lease.state.advance("fund")

    async def require_healthy(self, gpus: Sequence[Gpu]) -> None:
        if self._bidding.leaving:
            raise Refused("it is shutting down")
        if self.evicting:
            raise Refused("it was drained")
        for state in await self._context.survey(gpus):
            if state.fault or state.occupied:
                raise Refused(f"a GPU cannot be used: {state.fault or 'another process is on it'}")

    async def _start_job(self, lease: ProviderLease, task: Task) -> RunningLease:
        context, terms, runtime = self._context, lease.terms, self._context.runtime_of(lease.terms)
        lease.state.advance("start")
        lease.state.advance("confirm_files")  # a host reads `Start` only after the files
        context.ledger.start_lease(terms.lease, self._system.clock.now_ms())
        if self.survives_restart(terms):
            lease.workspace.save()
        if runtime.survives_restart or terms.scheme.prepayment:
            # Otherwise a restart would take the job for an orphan, or lose its voucher.
            await context.ledger.flush()
        job_log = self._open_log(terms)
        try:
            with trio.move_on_after(terms.bid.start_ms / 1000 + limits.STOP_GRACE_S) as starting:
                if terms.award.traits.runs_trials:
                    job: Running = Trials(runtime, lease.workspace, task, context.store(terms))
                else:
                    job = await runtime.start(task)
            if starting.cancelled_caught:
                raise Refused("its runtime did not start the job in time")
        except BaseException:
            job_log.file.close()
            raise
        lease.state.advance("run")
        return RunningLease(context, terms, list(task.gpus), job, job_log, lease.workspace)

    def _open_log(self, terms: LeaseTerms) -> JobLog:
        return JobLog(self._system.files.open_log(self._context.folder(terms) / "log"))

    def _run_in_background(self, lease: ProviderLease, running: RunningLease, staged_ms: int = 0) -> None:
        lease.running = running
        self.nursery.start_soon(self._run, lease, running, staged_ms)
        if running.job and lease.overlay:
            carry_packets = partial(lease.overlay.carry, running.job.wire)
            until_gone = partial(running.changed.until, lambda: running.gone)
            self.nursery.start_soon(race, carry_packets, until_gone)
        self.changed.notify_all()

    async def _run(self, lease: ProviderLease, running: RunningLease, staged_ms: int) -> None:
        terms = lease.terms
        left_unpaid = partial(self._bidding.note_unpaid, terms)
        if staged_ms > FREE_STAGING_MS:
            self.nursery.start_soon(self._weigh_staging, running, staged_ms - FREE_STAGING_MS)
        try:
            if lease.state.phase == "running":
                await running.run_job(left_unpaid)
                lease.state.advance("end")
            reason = await running.await_release(left_unpaid)
        except StoreFailure:
            raise
        except Exception:  # a bug in one lease must not end the others
            log.exception("lease %s", terms.lease)
            reason = "internal error"
            if lease.link:
                lease.link.close()
            if running.job:
                await running.job.remove()
        finally:
            lease.running = None
            running.gone = True
            running.changed.notify_all()
            running.log.file.close()
        customer = short_id(terms.customer)
        log.info("lease %s for %s: %s, %d ms", terms.lease, customer, reason, running.issued.billed_ms)
        if running.paid.ending and running.paid.ending.kept:
            self._kept.add(terms.buyer, terms.lease, lease.workspace.folder)
        await self._release(lease, reason)

    async def _weigh_staging(self, running: RunningLease, staged_ms: int) -> None:
        """Count long staging as unpaid time. Otherwise an hour's download could cost 1 ms of rent."""
        await running.until_ended()
        if staged_ms > running.issued.billed_ms:
            self._bidding.note_unpaid(running.terms, staged_ms - running.issued.billed_ms)

    async def _release(self, lease: ProviderLease, reason: str) -> None:
        """Give back the GPUs, the network and the folder, and put the lease's end on disk."""
        context, terms = self._context, lease.terms
        context.inventory.release(terms.lease)
        context.runtime_of(terms).release(terms.lease)
        if lease.overlay:
            lease.overlay.close()
            lease.overlay = None
        inputs = Manifest.model_construct(entries=lease.workspace.inputs)
        reusable_files = inputs.large if reason in ("exited", "cancelled") else None
        await context.clear(terms, reusable_files, self.nursery)
        lease.state.advance("release")
        del self.leases[terms.lease]
        context.finish(terms)
        context.ledger.end_lease(terms.lease, self._system.clock.now_ms(), reason)
        self.changed.notify_all()
        await self._system.db.flush()

    async def recover(self) -> None:
        """After a restart, take up the leases whose jobs still run, or whose results wait for the buyer."""
        context, ledger = self._context, self._context.ledger
        open_leases = ledger.open_leases()
        may_be_running = {
            terms.lease: context.folder(terms)
            for terms in open_leases
            if self.survives_restart(terms) and not standing(ledger, terms)[1].ending
        }
        adopted = await context.runtime.adopt(may_be_running)
        await self._system.files.remove(
            self._system.folder / "leases", keep=[terms.lease for terms in open_leases]
        )
        for terms in open_leases:
            handles, job = adopted.get(terms.lease, ([], None))
            workspace = Workspace(self._system, context.folder(terms))
            lease = self.leases[terms.lease] = ProviderLease(
                terms, workspace, LeaseState("running" if job else "ended")
            )
            try:
                running = await self._reopen(lease, handles, job)
            except MeshError as error:
                await self._release(lease, str(error))
            else:
                self._run_in_background(lease, running)

    async def _reopen(self, lease: ProviderLease, handles: list[str], job: Running | None) -> RunningLease:
        """Raises MeshError if nothing of the lease is left, as after a crash in the middle of its release."""
        context, terms = self._context, lease.terms
        lease.workspace.reload()
        gpus = [gpu for gpu in context.inventory.devices if gpu.handle in handles]
        running = RunningLease(context, terms, gpus, job, self._open_log(terms), lease.workspace)
        if job:
            running.log.file.truncate(0)  # the runtime gives all of the output again
            context.inventory.holders.update(dict.fromkeys(handles, terms.lease))
            job.signal("thaw")
        elif not running.issued.ending:
            running.log.file.close()
            raise MeshError("the provider restarted")
        elif running.issued.ending.outputs:
            running.outputs = await lease.workspace.noted_outputs()
        return running
