"""The buyer's node. It owns jobs, and sees each one to its end."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import trio

from meshpeer.ledger.bundle import AttemptEvidence, Json, make_bundle
from meshpeer.ledger.database import StoreFailure
from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer import checkpoints
from meshpeer.peer.buyer.attempts import Attempts
from meshpeer.peer.buyer.auction import Floor
from meshpeer.peer.buyer.desk import Desk
from meshpeer.peer.buyer.experience import Experiences
from meshpeer.peer.buyer.funds import Funds
from meshpeer.peer.buyer.jobs import Interrupted, Job, JobStore, LiveJob
from meshpeer.peer.buyer.outcome import Outcome
from meshpeer.peer.buyer.preferences import Preferences
from meshpeer.peer.buyer.proofs import Proofs
from meshpeer.peer.buyer.refunds import Refunds
from meshpeer.peer.buyer.shortlist import Shortlister
from meshpeer.peer.buyer.spec import JobSpec
from meshpeer.peer.buyer.wallet import Wallet
from meshpeer.peer.discovery import Discovery
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.link import Links
from meshpeer.peer.world import World
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError, InputError, MeshError
from meshpeer.protocol.manifest import PARTS, Manifest
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.records import Contact

log = logging.getLogger(__name__)

LIVE_JOBS = 10_000
KEEP_SNAPSHOTS_S = 7 * 86_400


class Agent:
    def __init__(
        self,
        world: World,
        wallet: Wallet | None,
        preferences: Preferences,
        contacts: Sequence[Contact],
        nursery: trio.Nursery,
    ):
        links = Links(world.network)
        self.world = world
        self.discovery = Discovery(world, links, contacts)
        self.ledger = Ledger(world.db, world.mesh)
        self.store = JobStore(world.db)
        proofs = Proofs(world)
        directory, seen = self.discovery.directory, Experiences(world.db, world.clock)
        self.floor = Floor(
            world,
            links,
            directory,
            seen,
            proofs,
            Shortlister(directory, seen, proofs),
            self.discovery.refresh_soon,
            nursery,
        )
        self.funds = Funds(self.floor, self.ledger, wallet) if wallet else None
        idle_ms = preferences.idle_refund_ms
        self.refunds = Refunds(self.funds, self.ledger, world.clock, idle_ms) if self.funds else None
        self.live: dict[str, LiveJob] = {}
        self._desk = Desk(self.floor, self.ledger, self.store, self.funds, preferences)
        self._attempts = Attempts(self._desk, self.discovery, self.refunds)
        world.files.make_folder(world.folder / "logs")
        nursery.start_soon(self.discovery.run)
        nursery.start_soon(self._tidy)
        if self.refunds:
            nursery.start_soon(self.refunds.run)
        for job in self.store.unfinished():
            self._launch(job)

    def submit(self, spec: JobSpec, job_id: str | None = None) -> LiveJob:
        if spec.budget is None:
            spec = spec.model_copy(update={"budget": self._desk.preferences.budget})
        if self.world.mesh.token and spec.budget != 0:
            if spec.budget is None and not self.world.mesh.is_devnet:
                raise InputError("This network is paid, so a job needs a limit. Give one, as in --budget 20.")
            self.paying().wallet.unlocked()  # fail now, not at a top-up in the night
        if len(self.live) >= LIVE_JOBS:
            raise MeshError(f"{LIVE_JOBS:,} jobs are unfinished, which is the limit. Wait for some to end.")
        job_id = job_id or self.world.clock.random(6).hex()
        if self.store.has(job_id):
            raise InputError(f"There is already a job {job_id}.")
        if spec.resume is not None:
            earlier = self.find(spec.resume.strip().lower())
            self._require_ended(earlier)
            checkpoints.checkpoint_of(self._desk, earlier)
            spec = spec.model_copy(update={"resume": earlier.id})
        if spec.out:
            self.world.files.make_folder(Path(spec.out))  # fail now, not after the job was paid for
        job = Job(job_id, spec, spec.has_secrets, self.world.clock.now_ms())
        live = self._launch(job)
        self.store.add(job)
        return live

    def paying(self) -> Funds:
        if self.funds:
            return self.funds
        if self.world.mesh.token:
            raise MeshError("You have no wallet on this network. Run `meshctl wallet create`, or `import`.")
        raise MeshError(f"Network {self.world.mesh.name} is free, so there is no wallet.")

    async def extend(self, job: Job, budget: int | None, new_host_limit: int | None) -> None:
        """Each is the new total. Neither can be lowered, since the host may already hold our word."""
        if (live := self.live.get(job.id)) is None or job.ended_ms:
            raise MeshError(f"Job {job.id} has ended, so it cannot be extended.")
        if budget is None and new_host_limit is None:
            raise InputError("Give the new --budget, or the new --new-host-limit.")
        if budget is not None and not job.spec.budget:
            raise InputError(f"Job {job.id} has no budget to raise.")
        changes = {"budget": budget, "new_host_limit": new_host_limit}
        for name, now in (
            ("budget", job.spec.budget),
            ("new_host_limit", self._desk.new_host_limit(job.spec)),
        ):
            if (new := changes[name]) is not None and now is not None and new <= now:
                raise InputError(
                    f"--{name.replace('_', '-')} is the new total, and it is {format_usdc(now)} already. "
                    f"To add {format_usdc(new)}, give {format_usdc(now + new)}."
                )
        job.spec = job.spec.model_copy(update={name: new for name, new in changes.items() if new is not None})
        self.store.save_spec(job)
        await self.world.db.flush()
        live.nudge()
        with trio.move_on_after(1):  # so that the answer shows the job resumed
            while live.held_back and not live.ended.is_set():
                await live.log.grown.wait()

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

    def _require_ended(self, job: Job) -> None:
        if job.ended_ms is None:
            raise MeshError(f"Job {job.id} has not ended. Try `meshctl wait {job.id}` first.")

    async def fetch(self, job: Job, out: Path, *, checkpoint: bool = False) -> Manifest:
        self._require_ended(job)
        if checkpoint:
            saved = checkpoints.checkpoint_of(self._desk, job)
            await self.world.files.checkout(self._desk.checkpoints(job.id), saved, out)
            return saved
        outputs = self.store.manifest(job.id, "outputs") or Manifest()
        await self.world.files.checkout(self._desk.results, outputs, out)
        return outputs

    def bundle(self, job: Job) -> Json:
        attempts = [
            AttemptEvidence(
                award=row.deal.signed,
                extension=row.deal.extension,
                receipts=tuple(self.ledger.paid_receipts(row.deal.lease)),
            )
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
                await self.world.files.prune(self._desk.results / PARTS, 86_400)
            await trio.sleep(86_400)

    async def _see_through(self, live: LiveJob) -> None:
        job, rental = live.job, None
        with closing(live.log.file):
            try:
                await self._prepare(live)
                rental, outcome = await self._attempts.run(live)
            except Interrupted:
                outcome = Outcome("cancelled", None, "Cancelled.")
            except MeshError as error:
                outcome = Outcome("failed", None, str(error))
            except StoreFailure:
                raise
            except Exception as error:  # a bug in one job must not stop the payments of the others
                log.exception("job %s", job.id)
                outcome = Outcome("failed", None, f"Internal error ({type(error).__name__}). See agent.log.")
            outcome = await self._hand_over(live, outcome)
            for row in self.ledger.leases_of(job.id)[-1:] if job.spec.prepay_ms else ():
                await self._attempts.refund_prepayment(live, row.deal)
            job.state, job.exit_code, job.reason = outcome
            job.ended_ms = self.world.clock.now_ms()
            for row in self.ledger.leases_of(job.id):
                self._attempts.end_lease(row.deal, job.reason or "finished")
            self.store.save(job)
            self.store.drop_manifest(job.id, "inputs")
            await self.world.db.flush()
            if rental:
                await rental.release()
            if job.state == "succeeded" or not job.checkpoint_ms:
                await checkpoints.discard(self._desk, job)
            del self.live[job.id]
        live.prepared.set()
        live.ended.set()
        live.log.grown.ring()

    async def _prepare(self, live: LiveJob) -> None:
        job = live.job
        if job.spec.resume and not job.checkpoint_ms:
            await checkpoints.inherit(self._desk, job, self.find(job.spec.resume))
        if job.spec.dir:
            live.inputs = self.store.manifest(job.id, "inputs")
        if job.spec.dir and live.inputs is None:
            with live.interruptible():
                live.inputs = await self.world.files.snapshot(Path(job.spec.dir), self._desk.snapshots)
            self.store.save_manifest(job.id, "inputs", live.inputs)
            for what in live.inputs.left_out:
                live.tell("left_out", f"not uploaded: {what}")
        if not job.spec.prepay_ms:  # or the user would leave before there is a host to prepay
            live.prepared.set()

    async def _hand_over(self, live: LiveJob, outcome: Outcome) -> Outcome:
        job = live.job
        outputs = self.store.manifest(job.id, "outputs") or Manifest()
        try:
            if job.checkpoint_ms and outcome.state != "succeeded":
                live.tell("kept", f"its checkpoint is kept: meshctl run --resume {job.id} ...")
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
    world: World, wallet: Wallet | None, preferences: Preferences, contacts: Sequence[Contact]
) -> AsyncIterator[Agent]:
    async with trio.open_nursery() as nursery:
        yield Agent(world, wallet, preferences, contacts, nursery)
        nursery.cancel_scope.cancel()
