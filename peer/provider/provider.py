"""A provider: takes awards, sees each lease through, and watches over its GPUs."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.ledger.database import StoreFailure
from meshpeer.ledger.receipts import Deal
from meshpeer.peer.concurrency import Bell, race
from meshpeer.peer.discovery.probes import Probes
from meshpeer.peer.discovery.pull_handler import Registrar
from meshpeer.peer.discovery.service import Discovery
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.network import Stream
from meshpeer.peer.interfaces.runtime import JOB_FOLDERS, Running, Task
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.messaging.link import Handler, Link, Links, answer_requests
from meshpeer.peer.provider.context import Premises
from meshpeer.peer.provider.files.kept_files import KeptFiles
from meshpeer.peer.provider.files.workspace import Workspace
from meshpeer.peer.provider.lease import Lease, standing
from meshpeer.peer.provider.lease_access import Visits
from meshpeer.peer.provider.payments.channels import ChannelOver
from meshpeer.peer.provider.payments.credit import Lending
from meshpeer.peer.provider.steps.advertise import Advertiser
from meshpeer.peer.provider.steps.bid import Bidding
from meshpeer.peer.provider.steps.session import Attendance
from meshpeer.peer.provider.steps.stage import Staging
from meshpeer.peer.provider.workloads.trials import Trials
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, Refused
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import (
    Abandon,
    Ask,
    Busy,
    Close,
    Connect,
    Done,
    Exec,
    FetchCheckpoint,
    Fund,
    Hire,
    ListRecords,
    Message,
    Peek,
    Probe,
    Refunded,
    Resume,
    Tether,
)
from meshpeer.protocol.records import Contact, Machine
from meshpeer.protocol.text import short_id

log = logging.getLogger(__name__)

KEEP_INPUTS_S = 7 * 86_400
TIDY_EVERY_S = 60
FREE_STAGING_MS = 10 * 60_000  # an honest first try of a large image is often short
SURVEY_EVERY_S, IDLE_SURVEY_EVERY_S = 2, 10


class Provider:
    def __init__(self, premises: Premises, machine: Machine, first_contacts: Sequence[Contact]) -> None:
        self.premises = premises
        links = Links(premises.world.network)
        self.discovery = Discovery(premises.world, links, first_contacts, selling=True)
        self.probes = Probes(premises.world, links, self.discovery)
        self.bidding = Bidding(premises, machine)
        self.deals: dict[str, Deal] = {}  # from the award until the lease is let go
        self.leases: dict[str, Lease] = {}  # from the start
        self._lending = Lending(premises.till, self.deals, self.leases) if premises.till else None
        self.other_handlers: dict[type[Message], Handler] = {}
        self._evicting = False
        self._lease_changed = Bell()
        self._world = premises.world
        self._staging = Staging(premises, links)
        self._kept = KeptFiles(premises.world.files, premises.world.folder / "kept")
        self._visits = Visits(premises, self._lease_of, self._kept)
        self._advertiser = Advertiser(premises, self.discovery, machine)
        self._registrar = Registrar(premises.world, self.discovery.directory, self.discovery.joined)
        self._links: dict[str, Link] = {}

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            await self._recover()
            await self.premises.survey(self.premises.stock.devices)
            self._world.network.serve(self._serve)
            for chore in (
                self.discovery.run,
                self._advertiser.run,
                self._watch_gpus,
                self._tidy,
                self._kept.run,
            ):
                self._nursery.start_soon(chore)
            if self._lending:
                self._nursery.start_soon(self._lending.run)
            task_status.started()

    async def until_idle(self) -> None:
        """Until no job runs, and no buyer is collecting."""
        stock = self.premises.stock
        while self._links or stock.holders:
            await race(self._lease_changed.wait, stock.changed.wait)

    def drain(self, draining: bool, *, evict: bool = False) -> None:
        for lease in self.leases.values() if evict else ():
            if not lease.deal.award.outright:  # which could not move, and has paid for its time
                lease.stop("host_stopped", "it was drained")
        self.premises.stock.draining, self._evicting = draining, evict
        self.premises.stock.changed.ring()

    async def leave(self) -> None:
        """Freeze the jobs that the next start can adopt; stop the others, and let their buyers collect."""
        premises = self.premises
        self.bidding.leaving = True
        for returns in self._staging.returns.values():
            returns.end(hang_up=False)
        for lease in self.leases.values():
            if self._outlives(lease.deal):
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
        if premises.till and any(account.unclaimed for account in premises.ledger.accounts.values()):
            with trio.move_on_after(limits.REPLY_S):
                try:
                    await premises.till.settlement.claim()
                except MeshError as error:
                    log.warning("vouchers are left unclaimed; run `meshpeer claim`: %s", error)
        await self._world.db.flush()

    def _outlives(self, deal: Deal) -> bool:
        """A queue of trials, and the wire between nodes, live in this process."""
        return self.premises.runtime_of(deal).outlives and deal.award.role == "job"

    async def _recover(self) -> None:
        """Take up the leases whose jobs still run, or whose results are still to be collected."""
        premises, ledger = self.premises, self.premises.ledger
        deals = ledger.open_leases()
        running = (deal for deal in deals if self._outlives(deal) and not standing(ledger, deal)[1].ending)
        adopted = await premises.runtime.adopt({deal.lease: premises.folder(deal) for deal in running})
        await self._world.files.remove(self._world.folder / "leases", keep=[deal.lease for deal in deals])
        for deal in deals:
            self.deals[deal.lease] = deal
            handles, job = adopted.get(deal.lease, ([], None))
            gpus = [gpu for gpu in premises.stock.devices if gpu.handle in handles]
            try:
                lease = Lease(
                    premises,
                    deal,
                    gpus,
                    job,
                    self._open_spool(deal),
                    Workspace.load(self._world, premises.folder(deal)),
                )
                if job:
                    lease.log.file.truncate(0)  # the runtime gives all of the output again
                    premises.stock.holders.update(dict.fromkeys(handles, deal.lease))
                    job.signal("thaw")
                elif not lease.issued.ending:
                    lease.log.file.close()
                    raise MeshError("the provider restarted")
                elif lease.issued.ending.outputs:
                    lease.outputs = await lease.workspace.noted_outputs()
            except MeshError as error:
                await self._end(deal, str(error))
            else:
                self._launch(lease)

    async def _watch_gpus(self) -> None:
        stock = self.premises.stock
        while True:
            if stock.holders or any(state.occupied for state in stock.states.values()):
                await trio.sleep(SURVEY_EVERY_S)
            else:
                with trio.move_on_after(IDLE_SURVEY_EVERY_S):
                    await stock.changed.wait()
            before, devices = dict(stock.states), stock.devices
            for gpu, state in zip(devices, await self.premises.survey(devices), strict=True):
                if state.fault and not before[gpu.handle].fault:
                    log.error("GPU %s has failed: %s", gpu.handle, state.fault)
                if state.fault and (lease := self.leases.get(stock.holders.get(gpu.handle, ""))):
                    lease.fail(state.fault)

    async def _tidy(self) -> None:
        premises, world = self.premises, self._world
        while True:
            try:
                await premises.runtime.tidy()
                await self._lease_changed.until(lambda: not self._staging.receiving)
                await world.files.prune(
                    world.folder / "inputs", KEEP_INPUTS_S, premises.policy.file_cache_bytes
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
                ListRecords: self._registrar.answer,
                Probe: self.probes.answer,
                Ask: self.bidding.bid,
                Hire: self._hire,
                Resume: self._resume,
                FetchCheckpoint: self._send_checkpoint,
                Abandon: self._abandon,
                Connect: self._visits.connect,
                Exec: self._visits.run,
                Peek: self._visits.peek,
                Tether: self._staging.tether,
                Fund: self._fund,
                Close: self._close,
                **self.other_handlers,
            },
        )

    async def _hire(self, link: Link, hire: Hire) -> None:
        deal = self.bidding.check_award(link.peer, hire)
        if self._lending and deal.channel:
            try:
                self._lending.check_award(deal)
            except ChannelOver:
                return await link.send(Refunded())

        async def stage(gpus: list[Gpu]) -> Task:
            link.stream.favour(True)
            await link.send(Done())
            return await self._staging.stage(link, deal, gpus, partial(self._require_funds, deal))

        lease = await self.take_on(deal, stage)
        return await (self._attend(link, lease) if lease else link.send(Busy()))

    async def take_on(self, deal: Deal, stage: Callable[[list[Gpu]], Awaitable[Task]]) -> Lease | None:
        """Reserve the GPUs, stage the job and start it. None if they are not free."""
        premises = self.premises
        if (gpus := premises.stock.reserve(deal.bid.offer, deal.lease)) is None:
            return None
        self.bidding.answers["won"] += 1
        hired_ms = monotonic_ms()
        self.deals[deal.lease] = deal
        premises.ledger.add_lease(deal, deal.buyer, self._world.clock.now_ms())
        try:
            for name in JOB_FOLDERS:
                self._world.files.make_folder(premises.folder(deal) / name)
            premises.runtime_of(deal).hold(deal.lease, gpus, premises.folder(deal))
            lease = await self._start(deal, await stage(gpus))
        except BaseException as error:
            self.bidding.note_unpaid(deal, monotonic_ms() - hired_ms)
            with trio.CancelScope(shield=True):
                await premises.take_back(deal, gpus)
                await self._end(deal, f"never started: {error}")
            raise
        self._launch(lease, monotonic_ms() - hired_ms)
        return lease

    async def _require_funds(self, deal: Deal) -> None:
        if self._lending and deal.channel and not deal.award.outright:
            await self._lending.require_funds(deal)

    async def require_sound(self, gpus: Sequence[Gpu]) -> None:
        if self.bidding.leaving:
            raise Refused("it is shutting down")
        if self._evicting:
            raise Refused("it was drained")
        for state in await self.premises.survey(gpus):
            if state.fault or state.occupied:
                raise Refused(f"a GPU cannot be used: {state.fault or 'another process is on it'}")

    async def _start(self, deal: Deal, task: Task) -> Lease:
        premises = self.premises
        await self._require_funds(deal)
        await self.require_sound(task.gpus)
        premises.ledger.start_lease(deal.lease, self._world.clock.now_ms())
        workspace = self._staging.workspace_of(deal)
        if self._outlives(deal):
            workspace.save()
        if premises.runtime_of(deal).outlives or deal.award.prepay:
            # Or a restart would take the job for an orphan, or lose its voucher.
            await premises.ledger.flush()
        spool = self._open_spool(deal)
        try:
            with trio.move_on_after(deal.bid.start_ms / 1000 + limits.STOP_GRACE_S) as starting:
                job = await self._run(deal, task)
            if starting.cancelled_caught:
                raise Refused("its runtime did not start the job in time")
        except BaseException:
            spool.file.close()
            raise
        return Lease(premises, deal, list(task.gpus), job, spool, workspace)

    async def _run(self, deal: Deal, task: Task) -> Running:
        premises = self.premises
        if deal.award.role != "trials":
            return await premises.runtime_of(deal).start(task)
        return Trials(premises.runtime_of(deal), self._staging.workspace_of(deal), task, premises.store(deal))

    def _open_spool(self, deal: Deal) -> JobLog:
        return JobLog(self._world.files.open_log(self.premises.folder(deal) / "log"))

    def _launch(self, lease: Lease, staged_ms: int = 0) -> None:
        self.leases[lease.deal.lease] = lease
        self._nursery.start_soon(self._see_through, lease, staged_ms)
        if lease.job and (tethers := self._staging.tethers.get(lease.deal.lease)):
            self._nursery.start_soon(
                race, partial(tethers.carry, lease.job.wire), partial(lease.changed.until, lambda: lease.gone)
            )
        self._lease_changed.ring()

    async def _see_through(self, lease: Lease, staged_ms: int) -> None:
        deal = lease.deal
        if staged_ms > FREE_STAGING_MS:
            self._nursery.start_soon(self._weigh_staging, lease, staged_ms - FREE_STAGING_MS)
        try:
            reason = await lease.run(partial(self.bidding.note_unpaid, deal))
        except StoreFailure:
            raise
        except Exception:  # a bug in one lease must not end the others
            log.exception("lease %s", deal.lease)
            reason = "internal error"
            if link := self._links.get(deal.lease):
                link.close()
            if lease.job:
                await lease.job.remove()
        finally:
            del self.leases[deal.lease]
            lease.gone = True
            lease.changed.ring()
            lease.log.file.close()
        log.info(
            "lease %s for %s: %s, %d ms", deal.lease, short_id(deal.customer), reason, lease.issued.billed_ms
        )
        if lease.paid.ending and lease.paid.ending.kept:
            self._kept.add(deal.buyer, deal.lease, lease.workspace.folder)
        await self._end(deal, reason)

    async def _weigh_staging(self, lease: Lease, staged_ms: int) -> None:
        """Or an hour's wait for a download, or for another node, would cost one millisecond's rent."""
        await lease.until_ended()
        if staged_ms > lease.issued.billed_ms:
            self.bidding.note_unpaid(lease.deal, staged_ms - lease.issued.billed_ms)

    async def _end(self, deal: Deal, reason: str) -> None:
        self.premises.stock.release(deal.lease)
        self.premises.runtime_of(deal).release(deal.lease)
        inputs = Manifest.model_construct(entries=self._staging.workspace_of(deal).inputs)
        large = inputs.large if reason in ("exited", "cancelled") else None
        self._staging.forget(deal)
        await self.premises.clear(deal, large, self._nursery)
        del self.deals[deal.lease]
        self.premises.finish(deal)
        self.premises.ledger.end_lease(deal.lease, self._world.clock.now_ms(), reason)
        self._lease_changed.ring()
        await self._world.db.flush()

    async def _attend(self, link: Link, lease: Lease, outputs_seen: int = 0, receipts_seen: int = 0) -> None:
        name, outputs = lease.deal.lease, self.premises.folder(lease.deal) / "output"
        if earlier := self._links.get(name):
            earlier.close()
        self._links[name] = link
        link.stream.favour(True)
        try:
            await Attendance(link, lease, self._world.files, outputs).run(outputs_seen, receipts_seen)
        except LinkLost:
            raise
        except MeshError:  # the buyer is refused, and will not resume
            lease.stop("unpaid")
            lease.released.set()
            raise
        finally:
            if self._links.get(name) is link:
                del self._links[name]
            self._lease_changed.ring()

    def path_of(self, lease: str) -> str | None:
        return link.stream.path if (link := self._links.get(lease)) else None

    def _deal_of(self, buyer: str, lease: str) -> Deal:
        deal = self.deals.get(lease)
        if deal is None or deal.buyer != buyer:
            raise Refused("the host no longer has the lease")
        return deal

    def _lease_of(self, buyer: str, name: str) -> Lease:
        if (lease := self.leases.get(self._deal_of(buyer, name).lease)) is None:
            raise Refused("the lease is not running")
        return lease

    async def _once_started(self, deal: Deal) -> Lease:
        """The runtime may be starting its job this moment."""
        name = deal.lease
        with trio.move_on_after(limits.SILENCE_S):
            await self._lease_changed.until(lambda: name in self.leases or name not in self.deals)
            return self._lease_of(deal.buyer, name)
        raise LinkLost("the job has not started yet")

    async def _resume(self, link: Link, resume: Resume) -> None:
        deal = self._deal_of(link.peer, resume.lease)
        if not await self._staging.let_back_in(link, deal):
            lease = await self._once_started(deal)
            await self._attend(link, lease, resume.outputs_seen, resume.receipts_seen)

    async def _send_checkpoint(self, link: Link, request: FetchCheckpoint) -> None:
        lease = self._lease_of(link.peer, request.lease)
        link.stream.favour(True)
        await lease.checkpoints.send(link, request.held)

    async def _abandon(self, link: Link, request: Abandon) -> None:
        deal = self._deal_of(link.peer, request.lease)
        if returns := self._staging.returns.get(deal.lease):
            returns.end(hang_up=True)
        lease = await self._once_started(deal)
        lease.stop("unpaid")
        lease.released.set()
        await link.send(Done())

    async def _fund(self, link: Link, request: Fund) -> None:
        deal = self._deal_of(link.peer, request.lease)  # no gas without a lease
        if not (self._lending and deal.channel):
            raise Refused("the lease is free")
        async with self._staging.funding(deal):
            await self._lending.fund(link, deal, request)

    async def _close(self, link: Link, request: Close) -> None:
        if self._lending is None:
            raise Refused("this host knows no such channel")
        await self._lending.close(link, request)
