"""A provider: bids, takes awards, stages files and starts leases."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.ledger.database import StoreFailure
from meshpeer.ledger.receipts import Deal, Tally
from meshpeer.peer.bell import Bell
from meshpeer.peer.discovery import Discovery
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.link import Link, Links, answer_requests
from meshpeer.peer.provider.advertiser import Advertiser
from meshpeer.peer.provider.attendance import Attendance
from meshpeer.peer.provider.lease import Lease, Premises
from meshpeer.peer.transfer.exchange import receive_folder
from meshpeer.peer.world import Stream, Task
from meshpeer.protocol import limits
from meshpeer.protocol.deals import Bid
from meshpeer.protocol.errors import FileError, LinkLost, MeshError, PeerFault, Refused
from meshpeer.protocol.messages import (
    Ask,
    Busy,
    Close,
    Done,
    Folder,
    Fund,
    Hire,
    ListRecords,
    Quote,
    Resume,
    Start,
)
from meshpeer.protocol.records import Contact, Machine
from meshpeer.protocol.signed import seal
from meshpeer.protocol.text import short_id

log = logging.getLogger(__name__)

KEEP_INPUTS_S = 7 * 86_400


class Provider:
    def __init__(self, premises: Premises, machine: Machine, first_contacts: Sequence[Contact]) -> None:
        world, till = premises.world, premises.till
        self.premises = premises
        self.discovery = Discovery(world, Links(world.network), first_contacts)
        self.deals: dict[str, Deal] = {}  # from the award until the lease is let go
        self.leases: dict[str, Lease] = {}  # from the start
        self.answers: Counter[str] = Counter()
        self._world = world
        self._terms = till.terms if till else None
        self._advertiser = Advertiser(
            world, self.discovery, premises.stock.offers, machine, premises.runtime.name, self._terms
        )
        self._links: dict[str, Link] = {}
        self._lease_ended = Bell()
        self._leaving = False

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        world, ledger = self._world, self.premises.ledger
        for lease in ledger.open_leases():  # their processes died with the provider that ran them
            ledger.end_lease(lease, world.clock.now_ms(), "the provider restarted")
        await world.files.remove(world.folder / "leases")
        async with trio.open_nursery() as self._nursery:
            world.network.serve(self._serve)
            self._nursery.start_soon(self.discovery.run)
            self._nursery.start_soon(self._advertiser.run)
            if self.premises.till:
                self._nursery.start_soon(self.premises.till.watch)
            task_status.started()
            while True:
                await world.files.prune(world.folder / "inputs", KEEP_INPUTS_S)
                await trio.sleep(86_400)

    async def leave(self) -> None:
        """Stop every job, let the buyers collect, and cash what we hold."""
        self._leaving = True
        for lease in self.leases.values():
            lease.stop("host_stopped")
        with trio.move_on_after(1):
            await self._advertiser.withdraw()
        with trio.move_on_after(2 * limits.STOP_GRACE_S):
            await self._lease_ended.until(lambda: not self._links and not self.premises.stock.holders)
        if self.premises.till:
            with trio.move_on_after(limits.REPLY_S):
                try:
                    await self.premises.till.claim()
                except MeshError as error:
                    log.warning("vouchers are left unclaimed; run `meshpeer claim`: %s", error)
        await self._world.db.flush()

    async def _serve(self, stream: Stream) -> None:
        await answer_requests(
            stream,
            {
                ListRecords: self.discovery.answer,
                Ask: self._bid,
                Hire: self._hire,
                Resume: self._resume,
                Fund: self._fund,
                Close: self._close,
            },
        )

    def _admit(self, buyer: str) -> None:
        if self._leaving:
            raise Refused("it is shutting down")
        if not self.premises.runtime.isolates and buyer not in self.premises.policy.allow:
            self.answers["not_allowed"] += 1
            raise Refused("you are not on its allow list")

    async def _bid(self, link: Link, ask: Ask) -> None:
        stock, world = self.premises.stock, self._world
        self._admit(link.peer)
        fitting = stock.fitting(ask.need)
        if not fitting or ask.need.runtime != self.premises.runtime.name:
            raise Refused("it has nothing that fits")
        with trio.move_on_after(ask.wait_ms / 1000):
            await stock.freed.until(lambda: any(map(stock.free_for, fitting)))
        offer = next(filter(stock.free_for, fitting), None)
        self.answers["bid" if offer else "busy"] += 1
        if offer is None:
            return await link.send(Busy())
        now_ms = world.clock.now_ms()
        bid = Bid(
            buyer=link.peer,
            nonce=ask.nonce,
            offer=offer,
            terms=self._terms,
            issued_ms=now_ms,
            expires_ms=now_ms + limits.BID_LIFE_MS,
        )
        return await link.send(Quote(bid=seal(world.mesh, world.identity, bid)))

    async def _hire(self, link: Link, hire: Hire) -> None:
        premises = self.premises
        deal = self._check_award(link.peer, hire)
        gpus = premises.stock.reserve(deal.bid.offer, deal.lease)
        if gpus is None:
            return await link.send(Busy())
        self.answers["won"] += 1
        self.deals[deal.lease] = deal
        premises.ledger.add_lease(deal, deal.buyer, self._world.clock.now_ms())
        try:
            await link.send(Done())
            lease = await self._start(deal, gpus, await self._stage(link, deal))
        except BaseException as error:
            with trio.CancelScope(shield=True):
                await self._end(deal, f"never started: {error}")
            raise
        self.leases[deal.lease] = lease
        self._nursery.start_soon(self._see_through, lease)
        return await self._attend(link, lease)

    def _check_award(self, buyer: str, hire: Hire) -> Deal:
        world, till = self._world, self.premises.till
        self._admit(buyer)
        deal = Deal.verified(world.mesh, hire.award)
        if (deal.buyer, deal.provider) != (buyer, world.identity.id):
            raise PeerFault("the award is between other peers")
        if deal.bid.expires_ms <= world.clock.now_ms():
            raise Refused("the bid has expired")
        if self.premises.ledger.has_lease(deal.lease):
            raise PeerFault("the bid was already awarded")
        if till and deal.channel:
            till.check_channel(deal)
        return deal

    async def _stage(self, link: Link, deal: Deal) -> Start:
        files, folder = self._world.files, self.premises.folder(deal)
        files.make_folder(folder / "work")
        files.make_folder(folder / "output")
        request: Folder | Start = await link.receive(Folder, Start, within_s=limits.FUNDING_S)
        if isinstance(request, Start):
            return request
        store = self._world.folder / "inputs" / deal.buyer  # a shared one would tell what others have sent
        manifest = await receive_folder(link, files, request, store, durable=False)
        await files.checkout(store, manifest, folder / "work")
        await link.send(Done())
        return await link.receive(Start)

    async def _start(self, deal: Deal, gpus: list[Gpu], start: Start) -> Lease:
        premises, folder = self.premises, self.premises.folder(deal)
        if premises.till and deal.channel:
            sharing = [Tally.start(deal), *(lease.paid for lease in self._working_on(deal.channel))]
            await premises.till.require(deal, sum(t.reserve(premises.policy.credit_ms) for t in sharing))
        self._admit(deal.buyer)
        env = {**start.env, "MESH_JOB": deal.award.job}
        task = Task(start.command, env, [gpu.handle for gpu in gpus], folder / "work", folder / "output")
        spool = JobLog(self._world.files.open_log(folder / "log"))
        try:
            job = await premises.runtime.start(task)
        except BaseException:
            spool.file.close()
            raise
        premises.ledger.start_lease(deal.lease, self._world.clock.now_ms())
        return Lease(premises, deal, gpus, job, spool)

    def _working_on(self, channel: bytes) -> list[Lease]:
        return [x for x in self.leases.values() if x.deal.channel == channel and x.meter.state != "stopped"]

    async def _see_through(self, lease: Lease) -> None:
        deal = lease.deal
        try:
            reason = await lease.run()
        except StoreFailure:
            raise
        except Exception:  # a bug in one lease must not end the others
            log.exception("lease %s", deal.lease)
            reason = "internal error"
            if link := self._links.get(deal.lease):
                link.close()
        finally:
            del self.leases[deal.lease]
            lease.log.file.close()
        log.info("lease %s for %s: %s, %d ms", deal.lease, short_id(deal.buyer), reason, lease.paid.billed_ms)
        await self._end(deal, reason)

    async def _end(self, deal: Deal, reason: str) -> None:
        del self.deals[deal.lease]
        self.premises.stock.release(deal.lease)
        self.premises.ledger.end_lease(deal.lease, self._world.clock.now_ms(), reason)
        self._lease_ended.ring()
        with suppress(FileError):
            await self._world.files.remove(self.premises.folder(deal))
        await self._world.db.flush()

    async def _attend(self, link: Link, lease: Lease, outputs_seen: int = 0, receipts_seen: int = 0) -> None:
        name = lease.deal.lease
        if earlier := self._links.get(name):
            earlier.close()
        self._links[name] = link
        outputs: Path = self.premises.folder(lease.deal) / "output"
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
            self._lease_ended.ring()

    def _deal_of(self, buyer: str, lease: str) -> Deal:
        deal = self.deals.get(lease)
        if deal is None or deal.buyer != buyer:
            raise Refused("the host no longer has the lease")
        return deal

    async def _resume(self, link: Link, resume: Resume) -> None:
        lease = self.leases.get(self._deal_of(link.peer, resume.lease).lease)
        if lease is None:
            raise Refused("the lease is not running")
        await self._attend(link, lease, resume.outputs_seen, resume.receipts_seen)

    async def _fund(self, link: Link, request: Fund) -> None:
        deal, till = self._deal_of(link.peer, request.lease), self.premises.till  # no gas without a lease
        if not (till and deal.channel):
            raise Refused("the lease is free")
        await till.deposit(deal, request)
        await link.send(Done())

    async def _close(self, link: Link, request: Close) -> None:
        if self.premises.till is None or self._working_on(request.channel):
            raise Refused("a lease is still running on the channel")
        await self.premises.till.close(link.peer, request.channel, request.voucher)
        await link.send(Done())
