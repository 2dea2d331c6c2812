"""A provider: takes awards, sees each lease through, and watches over its GPUs."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.ledger.database import StoreFailure
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.peer.concurrency import Notifier, race
from meshpeer.peer.discovery.probes import Probes
from meshpeer.peer.discovery.pull_handler import RecordPullHandler
from meshpeer.peer.discovery.service import Discovery
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.network import Stream
from meshpeer.peer.interfaces.runtime import JOB_FOLDERS, Running, Task
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.messaging.link import Handler, Link, Links, answer_requests
from meshpeer.peer.provider.context import ProviderContext
from meshpeer.peer.provider.files.kept_files import KeptFiles
from meshpeer.peer.provider.files.workspace import Workspace
from meshpeer.peer.provider.lease import Lease, standing
from meshpeer.peer.provider.lease_access import LeaseAccess
from meshpeer.peer.provider.payments.channels import ChannelOver
from meshpeer.peer.provider.payments.credit import CreditControl
from meshpeer.peer.provider.steps.advertise import Advertiser
from meshpeer.peer.provider.steps.bid import Bidding
from meshpeer.peer.provider.steps.session import LeaseSession
from meshpeer.peer.provider.steps.stage import Staging
from meshpeer.peer.provider.workloads.trials import Trials
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, Refused
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import (
    Abandon,
    Ask,
    AwardMessage,
    Busy,
    Close,
    Connect,
    Done,
    Exec,
    FetchCheckpoint,
    FetchFolder,
    Fund,
    ListRecords,
    Message,
    OpenOverlay,
    Probe,
    Refunded,
    Resume,
)
from meshpeer.protocol.records import Contact, Machine
from meshpeer.protocol.text import short_id

log = logging.getLogger(__name__)

KEEP_INPUTS_S = 7 * 86_400
TIDY_EVERY_S = 60
FREE_STAGING_MS = 10 * 60_000  # an honest first try of a large image is often short
SURVEY_EVERY_S, IDLE_SURVEY_EVERY_S = 2, 10


class Provider:
    def __init__(self, context: ProviderContext, machine: Machine, first_contacts: Sequence[Contact]) -> None:
        self.context = context
        links = Links(context.system.network)
        self.discovery = Discovery(context.system, links, first_contacts, selling=True)
        self.probes = Probes(context.system, links, self.discovery)
        self.bidding = Bidding(context, machine)
        self.lease_terms: dict[str, LeaseTerms] = {}  # from the award until the lease is let go
        self.leases: dict[str, Lease] = {}  # from the start
        self._credit = (
            CreditControl(context.channels, self.lease_terms, self.leases) if context.channels else None
        )
        self.other_handlers: dict[type[Message], Handler] = {}
        self._evicting = False
        self._lease_changed = Notifier()
        self._system = context.system
        self._staging = Staging(context, links)
        self._kept = KeptFiles(context.system.files, context.system.folder / "kept")
        self._access = LeaseAccess(context, self._lease_of, self._kept)
        self._advertiser = Advertiser(context, self.discovery, machine)
        self._pull_handler = RecordPullHandler(
            context.system, self.discovery.directory, self.discovery.joined
        )
        self._links: dict[str, Link] = {}

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            await self._recover()
            await self.context.survey(self.context.inventory.devices)
            self._system.network.serve(self._serve)
            for task in (
                self.discovery.run,
                self._advertiser.run,
                self._watch_gpus,
                self._tidy,
                self._kept.run,
            ):
                self._nursery.start_soon(task)
            if self._credit:
                self._nursery.start_soon(self._credit.run)
            task_status.started()

    async def until_idle(self) -> None:
        """Until no job runs, and no buyer is collecting."""
        inventory = self.context.inventory
        while self._links or inventory.holders:
            await race(self._lease_changed.wait, inventory.changed.wait)

    def drain(self, draining: bool, *, evict: bool = False) -> None:
        for lease in self.leases.values() if evict else ():
            if not lease.terms.award.outright:  # which could not move, and has paid for its time
                lease.stop("host_stopped", "it was drained")
        self.context.inventory.draining, self._evicting = draining, evict
        self.context.inventory.changed.notify_all()

    async def leave(self) -> None:
        """Freeze the jobs that the next start can adopt; stop the others, and let their buyers collect."""
        context = self.context
        self.bidding.leaving = True
        for reconnect in self._staging.reconnects.values():
            reconnect.end(hang_up=False)
        for lease in self.leases.values():
            if self._survives_restart(lease.terms):
                lease.suspend()
            else:
                lease.stop("host_stopped")
        if any(lease.restarting for lease in self.leases.values()):
            await trio.sleep(1)  # for the freeze, and the last receipts' payments
        else:
            with trio.move_on_after(1):
                await self._advertiser.withdraw()
            with trio.move_on_after(limits.SAVING_GRACE_S + 2 * limits.REPLY_S):
                await self.until_idle()
        if context.channels and any(account.unclaimed for account in context.ledger.accounts.values()):
            with trio.move_on_after(limits.REPLY_S):
                try:
                    await context.channels.settlement.claim()
                except MeshError as error:
                    log.warning("vouchers are left unclaimed; run `meshpeer claim`: %s", error)
        await self._system.db.flush()

    def _survives_restart(self, terms: LeaseTerms) -> bool:
        return self.context.runtime_of(terms).survives_restart and terms.award.traits.survives_restart

    async def _recover(self) -> None:
        """Take up the leases whose jobs still run, or whose results are still to be collected."""
        context, ledger = self.context, self.context.ledger
        lease_terms = ledger.open_leases()
        running = (
            terms
            for terms in lease_terms
            if self._survives_restart(terms) and not standing(ledger, terms)[1].ending
        )
        adopted = await context.runtime.adopt({terms.lease: context.folder(terms) for terms in running})
        await self._system.files.remove(
            self._system.folder / "leases", keep=[terms.lease for terms in lease_terms]
        )
        for terms in lease_terms:
            self.lease_terms[terms.lease] = terms
            handles, job = adopted.get(terms.lease, ([], None))
            gpus = [gpu for gpu in context.inventory.devices if gpu.handle in handles]
            try:
                lease = Lease(
                    context,
                    terms,
                    gpus,
                    job,
                    self._open_spool(terms),
                    Workspace.load(self._system, context.folder(terms)),
                )
                if job:
                    lease.log.file.truncate(0)  # the runtime gives all of the output again
                    context.inventory.holders.update(dict.fromkeys(handles, terms.lease))
                    job.signal("thaw")
                elif not lease.issued.ending:
                    lease.log.file.close()
                    raise MeshError("the provider restarted")
                elif lease.issued.ending.outputs:
                    lease.outputs = await lease.workspace.noted_outputs()
            except MeshError as error:
                await self._end(terms, str(error))
            else:
                self._launch(lease)

    async def _watch_gpus(self) -> None:
        inventory = self.context.inventory
        while True:
            if inventory.holders or any(state.occupied for state in inventory.states.values()):
                await trio.sleep(SURVEY_EVERY_S)
            else:
                with trio.move_on_after(IDLE_SURVEY_EVERY_S):
                    await inventory.changed.wait()
            before, devices = dict(inventory.states), inventory.devices
            for gpu, state in zip(devices, await self.context.survey(devices), strict=True):
                if state.fault and not before[gpu.handle].fault:
                    log.error("GPU %s has failed: %s", gpu.handle, state.fault)
                if state.fault and (lease := self.leases.get(inventory.holders.get(gpu.handle, ""))):
                    lease.fail(state.fault)

    async def _tidy(self) -> None:
        context, system = self.context, self._system
        while True:
            try:
                await context.runtime.tidy()
                await self._lease_changed.until(lambda: not self._staging.receiving)
                await system.files.prune(
                    system.folder / "inputs", KEEP_INPUTS_S, context.policy.file_cache_bytes
                )
            except MeshError as error:
                log.warning("cannot clear the caches: %s", error)
            with trio.move_on_after(86_400):
                await self._lease_changed.wait()
            await trio.sleep(TIDY_EVERY_S)

    async def _serve(self, stream: Stream) -> None:
        await answer_requests(
            stream,
            {
                ListRecords: self._pull_handler.answer,
                Probe: self.probes.answer,
                Ask: self.bidding.bid,
                AwardMessage: self._accept_award,
                Resume: self._resume,
                FetchCheckpoint: self._send_checkpoint,
                Abandon: self._abandon,
                Connect: self._access.connect,
                Exec: self._access.run,
                FetchFolder: self._access.send_folder,
                OpenOverlay: self._staging.open_overlay,
                Fund: self._fund,
                Close: self._close,
                **self.other_handlers,
            },
        )

    async def _accept_award(self, link: Link, message: AwardMessage) -> None:
        terms = self.bidding.check_award(link.peer, message)
        if self._credit and terms.channel:
            try:
                self._credit.check_award(terms)
            except ChannelOver:
                return await link.send(Refunded())

        async def stage(gpus: list[Gpu]) -> Task:
            link.stream.set_priority(True)
            await link.send(Done())
            return await self._staging.stage(link, terms, gpus, partial(self._require_funds, terms))

        lease = await self.start_lease(terms, stage)
        return await (self._serve_session(link, lease) if lease else link.send(Busy()))

    async def start_lease(
        self, terms: LeaseTerms, stage: Callable[[list[Gpu]], Awaitable[Task]]
    ) -> Lease | None:
        """Reserve the GPUs, stage the job and start it. None if they are not free."""
        context = self.context
        if (gpus := context.inventory.reserve(terms.bid.offer, terms.lease)) is None:
            return None
        self.bidding.answers["won"] += 1
        awarded_ms = monotonic_ms()
        self.lease_terms[terms.lease] = terms
        context.ledger.add_lease(terms, terms.buyer, self._system.clock.now_ms())
        try:
            for name in JOB_FOLDERS:
                self._system.files.make_folder(context.folder(terms) / name)
            context.runtime_of(terms).hold(terms.lease, gpus, context.folder(terms))
            lease = await self._start(terms, await stage(gpus))
        except BaseException as error:
            self.bidding.note_unpaid(terms, monotonic_ms() - awarded_ms)
            with trio.CancelScope(shield=True):
                await context.take_back(terms, gpus)
                await self._end(terms, f"never started: {error}")
            raise
        self._launch(lease, monotonic_ms() - awarded_ms)
        return lease

    async def _require_funds(self, terms: LeaseTerms) -> None:
        if self._credit and terms.channel and not terms.award.outright:
            await self._credit.require_funds(terms)

    async def require_healthy(self, gpus: Sequence[Gpu]) -> None:
        if self.bidding.leaving:
            raise Refused("it is shutting down")
        if self._evicting:
            raise Refused("it was drained")
        for state in await self.context.survey(gpus):
            if state.fault or state.occupied:
                raise Refused(f"a GPU cannot be used: {state.fault or 'another process is on it'}")

    async def _start(self, terms: LeaseTerms, task: Task) -> Lease:
        context = self.context
        await self._require_funds(terms)
        await self.require_healthy(task.gpus)
        context.ledger.start_lease(terms.lease, self._system.clock.now_ms())
        workspace = self._staging.workspace_of(terms)
        if self._survives_restart(terms):
            workspace.save()
        if context.runtime_of(terms).survives_restart or terms.award.prepay:
            # Or a restart would take the job for an orphan, or lose its voucher.
            await context.ledger.flush()
        spool = self._open_spool(terms)
        try:
            with trio.move_on_after(terms.bid.start_ms / 1000 + limits.STOP_GRACE_S) as starting:
                job = await self._run(terms, task)
            if starting.cancelled_caught:
                raise Refused("its runtime did not start the job in time")
        except BaseException:
            spool.file.close()
            raise
        return Lease(context, terms, list(task.gpus), job, spool, workspace)

    async def _run(self, terms: LeaseTerms, task: Task) -> Running:
        context = self.context
        if not terms.award.traits.runs_trials:
            return await context.runtime_of(terms).start(task)
        return Trials(
            context.runtime_of(terms), self._staging.workspace_of(terms), task, context.store(terms)
        )

    def _open_spool(self, terms: LeaseTerms) -> JobLog:
        return JobLog(self._system.files.open_log(self.context.folder(terms) / "log"))

    def _launch(self, lease: Lease, staged_ms: int = 0) -> None:
        self.leases[lease.terms.lease] = lease
        self._nursery.start_soon(self._run_lease, lease, staged_ms)
        if lease.job and (overlay := self._staging.overlays.get(lease.terms.lease)):
            self._nursery.start_soon(
                race,
                partial(overlay.carry, lease.job.wire),
                partial(lease.changed.until, lambda: lease.gone),
            )
        self._lease_changed.notify_all()

    async def _run_lease(self, lease: Lease, staged_ms: int) -> None:
        terms = lease.terms
        if staged_ms > FREE_STAGING_MS:
            self._nursery.start_soon(self._weigh_staging, lease, staged_ms - FREE_STAGING_MS)
        try:
            reason = await lease.run(partial(self.bidding.note_unpaid, terms))
        except StoreFailure:
            raise
        except Exception:  # a bug in one lease must not end the others
            log.exception("lease %s", terms.lease)
            reason = "internal error"
            if link := self._links.get(terms.lease):
                link.close()
            if lease.job:
                await lease.job.remove()
        finally:
            del self.leases[terms.lease]
            lease.gone = True
            lease.changed.notify_all()
            lease.log.file.close()
        log.info(
            "lease %s for %s: %s, %d ms",
            terms.lease,
            short_id(terms.customer),
            reason,
            lease.issued.billed_ms,
        )
        if lease.paid.ending and lease.paid.ending.kept:
            self._kept.add(terms.buyer, terms.lease, lease.workspace.folder)
        await self._end(terms, reason)

    async def _weigh_staging(self, lease: Lease, staged_ms: int) -> None:
        """Or an hour's wait for a download, or for another node, would cost one millisecond's rent."""
        await lease.until_ended()
        if staged_ms > lease.issued.billed_ms:
            self.bidding.note_unpaid(lease.terms, staged_ms - lease.issued.billed_ms)

    async def _end(self, terms: LeaseTerms, reason: str) -> None:
        self.context.inventory.release(terms.lease)
        self.context.runtime_of(terms).release(terms.lease)
        inputs = Manifest.model_construct(entries=self._staging.workspace_of(terms).inputs)
        large = inputs.large if reason in ("exited", "cancelled") else None
        self._staging.forget(terms)
        await self.context.clear(terms, large, self._nursery)
        del self.lease_terms[terms.lease]
        self.context.finish(terms)
        self.context.ledger.end_lease(terms.lease, self._system.clock.now_ms(), reason)
        self._lease_changed.notify_all()
        await self._system.db.flush()

    async def _serve_session(
        self, link: Link, lease: Lease, outputs_seen: int = 0, receipts_seen: int = 0
    ) -> None:
        name, outputs = lease.terms.lease, self.context.folder(lease.terms) / "output"
        if earlier := self._links.get(name):
            earlier.close()
        self._links[name] = link
        link.stream.set_priority(True)
        try:
            await LeaseSession(link, lease, self._system.files, outputs).run(outputs_seen, receipts_seen)
        except LinkLost:
            raise
        except MeshError:  # the buyer is refused, and will not resume
            lease.stop("unpaid")
            lease.released.set()
            raise
        finally:
            if self._links.get(name) is link:
                del self._links[name]
            self._lease_changed.notify_all()

    def path_of(self, lease: str) -> str | None:
        return link.stream.path if (link := self._links.get(lease)) else None

    def _terms_of(self, buyer: str, lease: str) -> LeaseTerms:
        terms = self.lease_terms.get(lease)
        if terms is None or terms.buyer != buyer:
            raise Refused("the host no longer has the lease")
        return terms

    def _lease_of(self, buyer: str, name: str) -> Lease:
        if (lease := self.leases.get(self._terms_of(buyer, name).lease)) is None:
            raise Refused("the lease is not running")
        return lease

    async def _once_started(self, terms: LeaseTerms) -> Lease:
        """The runtime may be starting its job this moment."""
        name = terms.lease
        with trio.move_on_after(limits.SILENCE_S):
            await self._lease_changed.until(lambda: name in self.leases or name not in self.lease_terms)
            return self._lease_of(terms.buyer, name)
        raise LinkLost("the job has not started yet")

    async def _resume(self, link: Link, resume: Resume) -> None:
        terms = self._terms_of(link.peer, resume.lease)
        if not await self._staging.let_back_in(link, terms):
            lease = await self._once_started(terms)
            await self._serve_session(link, lease, resume.outputs_seen, resume.receipts_seen)

    async def _send_checkpoint(self, link: Link, request: FetchCheckpoint) -> None:
        lease = self._lease_of(link.peer, request.lease)
        link.stream.set_priority(True)
        await lease.checkpoints.send(link, request.held)

    async def _abandon(self, link: Link, request: Abandon) -> None:
        terms = self._terms_of(link.peer, request.lease)
        if reconnect := self._staging.reconnects.get(terms.lease):
            reconnect.end(hang_up=True)
        lease = await self._once_started(terms)
        lease.stop("unpaid")
        lease.released.set()
        await link.send(Done())

    async def _fund(self, link: Link, request: Fund) -> None:
        terms = self._terms_of(link.peer, request.lease)  # no gas without a lease
        if not (self._credit and terms.channel):
            raise Refused("the lease is free")
        async with self._staging.funding(terms):
            await self._credit.fund(link, terms, request)

    async def _close(self, link: Link, request: Close) -> None:
        if self._credit is None:
            raise Refused("this host knows no such channel")
        await self._credit.close(link, request)
