"""The course of one job, whatever its kind: prepare, run, hand the results over, and put the end on disk."""

import logging
from collections.abc import Callable, Container
from contextlib import closing
from pathlib import Path
from typing import Protocol

import trio

from meshpeer.ledger.database import StoreFailure
from meshpeer.market.job_state import EVENT_THAT_LEADS_TO
from meshpeer.peer.buyer.attempts import Attempts
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import Interrupted, Job, LiveJob, Stopped, Workload
from meshpeer.peer.buyer.job.outcome import CANCELLED, Outcome
from meshpeer.peer.buyer.job.outputs import delivery_of, describe_kept, kept_on_hosts, salvage_from_snapshot
from meshpeer.peer.buyer.job.secrets import advice_on
from meshpeer.peer.buyer.lease import BuyerLease
from meshpeer.peer.buyer.steps import checkpoints
from meshpeer.peer.buyer.workloads.cloud import Cloud, Fallback
from meshpeer.peer.buyer.workloads.group import Group
from meshpeer.peer.buyer.workloads.multinode import MultiNodeJob
from meshpeer.peer.buyer.workloads.service.replicas import Replicas
from meshpeer.peer.buyer.workloads.service.routing import Replica, Service
from meshpeer.peer.buyer.workloads.sweep.results import export
from meshpeer.peer.buyer.workloads.sweep.runner import Sweep
from meshpeer.peer.job_log import JobLog
from meshpeer.protocol.errors import FileError, InputError, MeshError
from meshpeer.protocol.manifest import REST_ARCHIVE, Manifest

log = logging.getLogger(__name__)


class Gateway(Protocol):
    def open(self, service: Service, nursery: trio.Nursery) -> str:
        """Returns the service's URL, the same as before if it had one. It is served until the job ends."""


def _failure(job: Job, error: Exception) -> Outcome:
    if isinstance(error, StoreFailure):
        raise error
    if isinstance(error, MeshError):
        return Outcome("failed", None, str(error), error.cause if isinstance(error, Stopped) else None)
    log.error("job %s", job.id, exc_info=error)  # a bug in one job must not stop the payments of the others
    return Outcome("failed", None, f"Internal error ({type(error).__name__}). See agent.log.")


class JobRunner:
    def __init__(
        self, context: BuyerContext, attempts: Attempts, gateway: Gateway | None, cloud: Cloud | None
    ) -> None:
        self.live: dict[str, LiveJob] = {}
        self.services: dict[str, Service] = {}
        self.sweeps: dict[str, Sweep] = {}
        self.watchers: list[Callable[[str], None]] = []
        self._context, self._attempts, self._gateway = context, attempts, gateway
        self.cloud = cloud
        self._system, self._store = context.system, context.store

    def launch(self, job: Job, workload: Workload | None = None, parent: LiveJob | None = None) -> LiveJob:
        job_log = JobLog(self._system.files.open_log(self._context.log(job.id)))
        live = self.live[job.id] = LiveJob(
            job, job_log, workload or Workload(), parent, changed=self._notify_watchers
        )
        if parent:
            parent.members.append(live)
            live.inputs = parent.inputs
        else:
            self._context.budgets[job.id] = job.spec.budget or 0
        self._context.market.nursery.start_soon(self._run_job, live)
        self._notify_watchers(job.root)
        return live

    def _notify_watchers(self, job: str) -> None:
        for watcher in self.watchers:
            watcher(job)

    async def _run_job(self, live: LiveJob) -> None:
        job, lease, ledger = live.job, None, self._context.ledger
        with closing(live.log.file):
            try:
                await self._prepare(live)
                lease, outcome = await self._run(live)
            except Interrupted:
                outcome = CANCELLED
            except Exception as error:
                outcome = _failure(job, error)
            if live.workload.awarded:
                live.workload.awarded[1].close()
            if outcome.state != "succeeded":
                checkpoints.undo_fall_back(self._context, job)
            if not live.parent:
                outcome = await self._hand_over(live, outcome)
            for row in ledger.leases_of(job.id)[-1:] if job.spec.prepay_ms else ():
                await self._attempts.refund_prepayment(live, row.terms)
            job.transition(EVENT_THAT_LEADS_TO[outcome.state], outcome.reason)
            job.exit_code, job.cause = outcome.exit_code, outcome.cause
            job.ended_ms = self._system.clock.now_ms()
            for row in (leases := ledger.leases_of(job.id)):
                self._attempts.end_lease(row.terms, job.reason or "finished")
            # A prepayment's refund may yet come.
            job.cost = None if live.parent or job.spec.prepay_ms else sum(row.cost for row in leases)
            self._store.save(job)
            is_resumable = job.checkpoint_ms and job.state != "succeeded" and not live.parent
            if not is_resumable:  # a job that resumes from it compares its own upload with this one
                self._store.drop_manifest(job.id, "inputs")
            await self._system.db.flush()
            if lease:
                await lease.release()
            # A node's checkpoint is its group's to gather, and nothing resumes from another member's.
            if not (live.workload.traits.has_peer_nodes or is_resumable):
                await checkpoints.discard(self._context, job)
            if not live.parent and (upload := self._context.upload_of(job)):
                await self._system.files.remove(upload)
            for live_ones in (self.live, self.services, self.sweeps, self._context.budgets):
                live_ones.pop(job.id, None)
        if live.parent:
            live.parent.members.remove(live)
        live.prepared.set()
        live.ended.set()
        live.notify_changed()

    async def _prepare(self, live: LiveJob) -> None:
        job = live.job
        if job.spec.has_members and not live.parent:
            await live.log.repair()
        if live.parent:
            await self._inherit(live)
            return
        job.spec = self._context.secrets.fill(job.spec, job.owner)
        if missing := job.spec.missing_secrets:
            why = "the agent restarted, so the job will pause if it needs a new host"
            live.emit_event("warning", f"{why}. To prevent that: {advice_on(missing)}")
        live.inputs = self._store.manifest(job.id, "inputs")
        if job.spec.dir and live.inputs is None:
            out = Path(job.spec.out) if job.spec.out else None
            with live.interruptible():
                live.inputs = await self._system.files.snapshot(
                    Path(job.spec.dir), self._context.snapshots, out
                )
            self._store.save_manifest(job.id, "inputs", live.inputs)
        await self._inherit(live)
        for what in (
            live.inputs.left_out if live.inputs and not self._context.ledger.leases_of(job.id) else ()
        ):
            live.emit_event("left_out", f"not uploaded: {what}")
        for entry in live.inputs.entries if live.inputs and job.spec.inputs else ():
            if (path := entry.path.decode(errors="replace")) in job.spec.inputs:
                raise InputError(
                    f"{path!r} is both an input and in --dir. Rename one, or list it in .meshignore."
                )
        if job.spec.port:
            self._open(live)
        if not job.spec.prepay_ms:  # or the user would leave before there is a host to prepay
            live.prepared.set()

    async def _inherit(self, live: LiveJob) -> None:
        job = live.job
        if job.spec.resume and not (job.checkpoint_ms or job.fell_back):
            await checkpoints.inherit(self._context, job, self._store.find(job.spec.resume), live.inputs)

    def _open(self, live: LiveJob) -> None:
        service = self.services[live.job.id] = Service(self._context, live)
        if not live.job.spec.replicas:
            live.workload = Replica(service)
        if self._gateway:
            live.job.url = self._gateway.open(service, self._context.market.nursery)
            self._store.save(live.job)

    async def _run(self, live: LiveJob) -> tuple[BuyerLease | None, Outcome]:
        spec = live.job.spec
        if spec.fallback and self.cloud and not self._context.ledger.leases_of(live.job.id):
            fallback, restarted = Fallback(self._context, self.cloud, live), bool(live.job.outside)
            if not restarted:
                await self._attempts.require_secrets(live)
                await self._attempts.awarder.warm()
            if (restarted or await fallback.choose()) and (
                outcome := await fallback.run(restarted=restarted)
            ):
                return None, outcome
        if live.parent or not spec.has_members:
            return await self._attempts.run(live)
        group = Group(self._context, live, self.launch)
        if spec.parallel:
            return None, await self.sweeps.setdefault(live.job.id, Sweep(self._context, group)).run()
        if spec.replicas:
            return None, await Replicas(group, self.services[live.job.id]).run()
        return None, await MultiNodeJob(self._context, self._attempts, group).run()

    async def outputs(self, job: Job, delivered: Container[int] = ()) -> Manifest:
        if job.spec.parallel and job.id == job.root:
            return await export(self._context, job.id, delivered)
        return self._store.manifest(job.id, "outputs") or Manifest()

    async def _hand_over(self, live: LiveJob, outcome: Outcome) -> Outcome:
        job, sweep = live.job, self.sweeps.get(live.job.id)
        try:
            job.kept = kept_on_hosts(self._context, job)
            for kept in job.kept:
                live.emit_event("kept", describe_kept(job, kept))
            if job.spec.parallel and not job.spec.out:
                return outcome
            if outcome.state != "succeeded":
                await salvage_from_snapshot(self._context, job)
            outputs = await self.outputs(job, sweep.queue.delivered if sweep else ())
            if job.checkpoint_ms and outcome.state != "succeeded":
                live.emit_event("kept", f"its checkpoint is kept: meshctl run --resume {job.id} ...")
            for what in outputs.left_out:
                live.emit_event("left_out", f"not downloaded: {what}")
            if outputs.left_out and any(entry.path == REST_ARCHIVE for entry in outputs.entries):
                live.emit_event(
                    "left_out", f"files that are too deep or too many are in {REST_ARCHIVE.decode()}"
                )
            if outputs.entries and job.spec.out:
                out, delivery = Path(job.spec.out), delivery_of(job, outcome.state)
                for note in await self._system.files.deliver(self._context.results, outputs, out, delivery):
                    live.emit_event("warning", note)
            elif outputs.entries:
                live.emit_event("outputs", f"the job wrote outputs: meshctl fetch {job.id} --out DIR")
        except FileError as error:
            advice = f"The outputs are safe: `meshctl fetch {job.id} --out DIR`."
            return Outcome("failed", outcome.exit_code, f"{error} {advice}")
        except Exception as error:
            return _failure(job, error)
        return outcome
