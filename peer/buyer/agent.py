"""The buyer's node. It owns jobs, and sees each one to its end."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import trio

from meshpeer.ledger.bundle import AttemptEvidence, Json, make_bundle
from meshpeer.ledger.database import StoreFailure
from meshpeer.ledger.receipts import Deal
from meshpeer.ledger.store import LeaseRow, Ledger
from meshpeer.peer.buyer.auction import Floor
from meshpeer.peer.buyer.desk import Desk
from meshpeer.peer.buyer.experience import Experiences
from meshpeer.peer.buyer.funds import Funds, Wallet
from meshpeer.peer.buyer.hiring import Hiring
from meshpeer.peer.buyer.jobs import Interrupted, Job, JobStore, LiveJob
from meshpeer.peer.buyer.outcome import Outcome, judge
from meshpeer.peer.buyer.proofs import Proofs, Unproven
from meshpeer.peer.buyer.rental import Rental
from meshpeer.peer.buyer.spec import JobSpec
from meshpeer.peer.discovery import Discovery
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.link import Link, Links
from meshpeer.peer.world import World
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError, InputError, MeshError, PeerError
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.records import Contact
from meshpeer.protocol.text import counted, short_id

log = logging.getLogger(__name__)

LIVE_JOBS = 10_000
UNPROVEN_HOSTS = 16
KEEP_SNAPSHOTS_S = 7 * 86_400


class Agent:
    def __init__(
        self, world: World, wallet: Wallet | None, contacts: Sequence[Contact], nursery: trio.Nursery
    ):
        links = Links(world.network)
        self.world = world
        self.discovery = Discovery(world, links, contacts)
        self.ledger = Ledger(world.db, world.mesh)
        self.store = JobStore(world.db)
        proofs = Proofs(world)
        self.floor = Floor(world, links, self.discovery.directory, Experiences(world.db), proofs, nursery)
        self.funds = Funds(self.floor, self.ledger, wallet) if wallet else None
        self.live: dict[str, LiveJob] = {}
        self._desk = Desk(self.floor, self.ledger, self.store, self.funds)
        self._hiring = Hiring(self._desk, self.discovery)
        world.files.make_folder(world.folder / "logs")
        nursery.start_soon(self.discovery.run)
        nursery.start_soon(self._tidy)
        for job in self.store.unfinished():
            self._launch(job)

    def submit(self, spec: JobSpec, job_id: str | None = None) -> LiveJob:
        if spec.budget is None and self.funds and not self.world.mesh.is_devnet:
            raise InputError("This network is paid, so a job needs a limit. Give one, as in --budget 20.")
        if len(self.live) >= LIVE_JOBS:
            raise MeshError(f"{LIVE_JOBS:,} jobs are unfinished, which is the limit. Wait for some to end.")
        job_id = job_id or self.world.clock.random(6).hex()
        if self.store.has(job_id):
            raise InputError(f"There is already a job {job_id}.")
        if spec.out:
            self.world.files.make_folder(Path(spec.out))  # fail now, not after the job was paid for
        job = Job(job_id, spec, spec.has_secrets, self.world.clock.now_ms())
        live = self._launch(job)
        self.store.add(job)
        return live

    def find(self, prefix: str) -> Job:
        live = self.live.get(prefix)
        return live.job if live else self.store.find(prefix)

    async def wait(self, job_id: str) -> Job:
        if live := self.live.get(job_id):
            await live.ended.wait()
            return live.job
        return self.store.find(job_id)

    async def cancel(self, job_id: str) -> Job:
        if live := self.live.get(job_id):
            live.cancel()
            self.store.save(live.job)
            await self.world.db.flush()
        return await self.wait(job_id)

    async def read_log(self, job_id: str, *, follow: bool) -> AsyncGenerator[bytes, None]:
        """The log's bytes from the start. Each reader has its own pace."""
        live, offset = self.live.get(job_id), 0
        with closing(self.world.files.open_log(self._log_path(job_id))) as file:
            while True:
                if live and follow:
                    file.size = live.log.file.size
                if data := file.read(offset, limits.CHUNK_BYTES):
                    offset += len(data)
                    yield data
                elif live and follow and not live.ended.is_set():
                    await live.log.grown.wait()
                else:
                    return

    async def fetch(self, job: Job, out: Path) -> Manifest:
        if job.ended_ms is None:
            raise MeshError(f"Job {job.id} has not ended. Try `meshctl wait {job.id}` first.")
        outputs = self.store.manifest(job.id, "outputs") or Manifest()
        await self.world.files.checkout(self._desk.results, outputs, out)
        return outputs

    def bundle(self, job: Job) -> Json:
        attempts = [
            AttemptEvidence(award=row.deal.signed, receipts=tuple(self.ledger.paid_receipts(row.deal.lease)))
            for row in self.ledger.leases_of(job.id)
        ]
        return make_bundle(self.world.mesh, self.world.identity, job.id, attempts)

    def _log_path(self, job_id: str) -> Path:
        return self.world.folder / "logs" / job_id

    def _launch(self, job: Job) -> LiveJob:
        live = self.live[job.id] = LiveJob(job, JobLog(self.world.files.open_log(self._log_path(job.id))))
        self.floor.nursery.start_soon(self._see_through, live)
        return live

    async def _tidy(self) -> None:
        while True:
            with suppress(FileError):
                await self.world.files.prune(self._desk.snapshots, KEEP_SNAPSHOTS_S)
            await trio.sleep(86_400)

    async def _see_through(self, live: LiveJob) -> None:
        job, rental = live.job, None
        with closing(live.log.file):
            try:
                await self._prepare(live)
                rental, outcome = await self._run_attempts(live)
            except Interrupted:
                outcome = Outcome("cancelled", None, "Cancelled.")
            except MeshError as error:
                outcome = Outcome("failed", None, str(error))
            except StoreFailure:
                raise
            except Exception as error:  # a bug in one job must not stop the payments of the others
                log.exception("job %s", job.id)
                outcome = Outcome("failed", None, f"Internal error ({type(error).__name__}). See agent.log.")
            job.state, job.exit_code, job.reason = await self._hand_over(live, outcome)
            job.ended_ms = self.world.clock.now_ms()
            for row in self.ledger.leases_of(job.id):
                self._end_lease(row.deal, job.reason or "finished")
            self.store.save(job)
            self.store.drop_inputs(job.id)
            await self.world.db.flush()
            if rental:
                await rental.release()
            del self.live[job.id]
        live.prepared.set()
        live.ended.set()
        live.log.grown.ring()

    async def _prepare(self, live: LiveJob) -> None:
        job = live.job
        if job.spec.dir:
            live.inputs = self.store.manifest(job.id, "inputs")
        if job.spec.dir and live.inputs is None:
            with live.interruptible():
                live.inputs = await self.world.files.snapshot(Path(job.spec.dir), self._desk.snapshots)
            self.store.save_manifest(job.id, "inputs", live.inputs)
            for what in live.inputs.left_out:
                live.tell("left_out", f"not uploaded: {what}")
        live.prepared.set()

    async def _run_attempts(self, live: LiveJob) -> tuple[Rental, Outcome]:
        job, spec = live.job, live.job.spec
        shunned: set[str] = set()
        unproven = 0
        while True:
            attempts = self.ledger.leases_of(job.id)
            last = attempts[-1] if attempts and attempts[-1].ended_ms is None else None
            if last and last.started_ms is None:
                self.ledger.decline_lease(last.deal.lease, self.world.clock.now_ms(), "the agent restarted")
                continue
            link, deal = (None, last.deal) if last else await self._hire(live, attempts, shunned)
            rental = Rental(self._desk, live, deal)
            try:
                if link:
                    ending = await rental.begin(link)
                else:
                    assert last
                    assert last.started_ms
                    ending = await rental.take_up(last.started_ms)
                outcome = judge(live, ending)
            except Unproven as error:  # nothing ran, so it is no attempt: the next bid wins
                self.ledger.decline_lease(deal.lease, self.world.clock.now_ms(), str(error))
                failure, unproven = f"host {short_id(deal.provider)} was refused: {error}", unproven + 1
                if unproven == UNPROVEN_HOSTS:
                    raise MeshError(f"{unproven} hosts in a row failed their check; {failure}.") from None
                live.tell("retrying", failure)
            except PeerError as error:
                await rental.release()
                self.floor.experiences.note(deal.provider, finished=False, folder=None)
                self._end_lease(deal, str(error))
                shunned.add(deal.provider)
                failure = f"host {short_id(deal.provider)} failed: {error}"
                if job.cancelling:
                    raise Interrupted("cancelled") from None
                if (tried := deal.award.attempt + 1) > spec.retries:
                    raise MeshError(f"Gave up after {counted(tried, 'attempt')}; {failure}.") from None
                self._requeue(live, failure)
            else:
                self.floor.experiences.note(deal.provider, finished=True, folder=spec.dir)
                return rental, outcome

    def _requeue(self, live: LiveJob, failure: str) -> None:
        live.job.state, live.job.reason = "queued", failure
        self.store.save(live.job)
        live.tell("retrying", f"{failure}; starting again")

    async def _hire(self, live: LiveJob, attempts: list[LeaseRow], shunned: set[str]) -> tuple[Link, Deal]:
        job, budget = live.job, live.job.spec.budget
        if job.has_secrets and not job.spec.has_secrets:
            raise MeshError("The agent restarted, and secrets are never stored. Submit the job again.")
        left = (limits.AMOUNT if budget is None else budget) - sum(attempt.paid for attempt in attempts)
        if budget and not left:
            raise MeshError(f"The budget of {format_usdc(budget)} USDC went on attempts that hosts failed.")
        with live.interruptible():
            deal, link = await self._hiring.hire(live, len(attempts), left, shunned)
        offer = deal.bid.offer
        gpus = f"{offer.count} x {offer.gpu.model}{' (simulated)' if offer.gpu.simulated else ''}"
        price = f"{format_usdc(offer.price)} USDC a GPU-hour"
        live.tell(
            "awarded", f"job {job.id} won {gpus} on {short_id(deal.provider)} at {price}", lease=deal.lease
        )
        if not deal.bid.internet:
            live.tell("offline", "this host gives jobs no network")
        return link, deal

    def _end_lease(self, deal: Deal, reason: str) -> None:
        self.ledger.end_lease(deal.lease, self.world.clock.now_ms(), reason)
        if self.funds and deal.channel:
            self.funds.release(deal)

    async def _hand_over(self, live: LiveJob, outcome: Outcome) -> Outcome:
        job = live.job
        outputs = self.store.manifest(job.id, "outputs") or Manifest()
        try:
            for what in outputs.left_out:
                live.tell("left_out", f"not downloaded: {what}")
            if outputs.entries and job.spec.out:
                await self.world.files.checkout(self._desk.results, outputs, Path(job.spec.out))
            elif outputs.entries:
                live.tell("outputs", f"the job wrote outputs: meshctl fetch {job.id} --out DIR")
        except FileError as error:
            advice = f"The outputs are safe: `meshctl fetch {job.id} --out DIR`."
            return Outcome("failed", outcome.exit_code, f"{error} {advice}")
        return outcome


@asynccontextmanager
async def open_agent(
    world: World, wallet: Wallet | None, contacts: Sequence[Contact]
) -> AsyncIterator[Agent]:
    async with trio.open_nursery() as nursery:
        yield Agent(world, wallet, contacts, nursery)
        nursery.cancel_scope.cancel()
