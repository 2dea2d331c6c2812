"""The buyer's node. It owns jobs, and sees each one to its end."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import trio

from meshpeer.ledger.bundle import AttemptEvidence, Json, covered, make_bundle
from meshpeer.ledger.store import Ledger
from meshpeer.peer.buyer.attempts import Attempts
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.host_history import HostHistory
from meshpeer.peer.buyer.job.live_access import files_so_far
from meshpeer.peer.buyer.job.model import Job, LiveJob
from meshpeer.peer.buyer.job.outputs import collect_late, fetch_kept
from meshpeer.peer.buyer.job.runner import Gateway, JobRunner
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.buyer.job.store import JobStore
from meshpeer.peer.buyer.payments.channels import Funds
from meshpeer.peer.buyer.payments.refunds import Refunds
from meshpeer.peer.buyer.payments.wallet import Wallet
from meshpeer.peer.buyer.steps import checkpoints
from meshpeer.peer.buyer.steps.auction import MarketContext
from meshpeer.peer.buyer.steps.presence import Presence
from meshpeer.peer.buyer.steps.shortlist import Shortlister
from meshpeer.peer.buyer.steps.verify import Proofs
from meshpeer.peer.buyer.team import Team
from meshpeer.peer.buyer.workloads.cloud import Cloud
from meshpeer.peer.buyer.workloads.sweep.runner import check_grid, identity_of, own_logs
from meshpeer.peer.buyer.workloads.sweep.trials import Params, TrialStore
from meshpeer.peer.config.preferences import Preferences
from meshpeer.peer.discovery.service import Discovery
from meshpeer.peer.folders.snapshot import split
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.job_log import JobLog
from meshpeer.peer.messaging.link import Links
from meshpeer.protocol import limits
from meshpeer.protocol.codec import unpack
from meshpeer.protocol.errors import FileError, Forbidden, InputError, MeshError
from meshpeer.protocol.leases import Receipt
from meshpeer.protocol.log_frames import EVENT, frame
from meshpeer.protocol.manifest import PARTS, Manifest
from meshpeer.protocol.messages import JobFolder
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.records import Contact
from meshpeer.protocol.text import counted

LIVE_JOBS = 10_000
ENDING_S = 2  # a job that refuses a fetch may be ending
KEEP_SNAPSHOTS_S = 7 * 86_400


def _still_writing(sweep: Job) -> MeshError:
    return MeshError(f"Sweep {sweep.id} is still writing to that folder. Wait for it, or give another --out.")


class Agent:
    def __init__(
        self,
        system: System,
        wallet: Wallet | None,
        preferences: Preferences,
        contacts: Sequence[Contact],
        nursery: trio.Nursery,
        gateway: Gateway | None = None,
        cloud: Cloud | None = None,
    ):
        links = Links(system.network)
        self.system = system
        self.discovery = Discovery(system, links, contacts)
        self.ledger = Ledger(system.db, system.mesh)
        self.store = JobStore(system.db)
        proofs = Proofs(system)
        directory, seen = self.discovery.directory, HostHistory(system.db, system.clock)
        presence = Presence(system.clock, links, self.discovery, wallet.chain if wallet else None)
        self.market = MarketContext(
            system,
            links,
            directory,
            seen,
            proofs,
            Shortlister(directory, seen, proofs),
            presence,
            self.discovery.refresh_soon,
            nursery,
        )
        self.funds = Funds(self.market, self.ledger, wallet) if wallet else None
        idle_ms = preferences.idle_refund_ms
        self.refunds = Refunds(self.funds, self.ledger, system.clock, idle_ms) if self.funds else None
        self.context = BuyerContext(
            self.market, self.ledger, self.store, TrialStore(system.db), self.funds, preferences
        )
        self.runner = JobRunner(
            self.context, Attempts(self.context, self.discovery, self.refunds), gateway, cloud
        )
        self.live = self.runner.live
        self.team = Team(system.db, self.store, self.ledger)
        system.files.make_folder(system.folder / "logs")
        nursery.start_soon(self.discovery.run)
        nursery.start_soon(presence.run)
        nursery.start_soon(self._tidy)
        if self.refunds:
            nursery.start_soon(self.refunds.run)
        for job in self.store.unfinished():
            self.runner.launch(job)

    def budgeted(self, spec: JobSpec, owner: str | None = None) -> JobSpec:
        if spec.budget is not None:
            if owner:
                self.team.require(owner, spec.budget)
            return spec
        budget = self.context.preferences.budget
        if owner:
            budget = min(self.team.left(owner), budget or limits.AMOUNT)
            if not budget and self.team.find(owner).credit:
                self.team.require(owner, 1)
        return spec.model_copy(update={"budget": budget})

    def submit(
        self,
        spec: JobSpec,
        job_id: str | None = None,
        inputs: Manifest | None = None,
        owner: str | None = None,
    ) -> LiveJob:
        """`inputs` stands for `spec.dir` where that has been read already."""
        spec = self.context.secrets.require(self.budgeted(spec, owner), owner)
        if spec.fallback and owner:
            raise Forbidden(
                "--fallback spends on the cloud account of the agent's owner, so only they may use it."
            )
        if spec.fallback and not spec.budget:
            raise InputError(
                "--fallback spends real money, so the job needs a limit. Give one, as in --budget 20."
            )
        if spec.fallback and self.runner.cloud:
            self.runner.cloud.require()
        if self.system.mesh.token and spec.budget != 0:
            if spec.budget is None and not self.system.mesh.is_devnet:
                raise InputError("This network is paid, so a job needs a limit. Give one, as in --budget 20.")
            self.paying().wallet.unlocked()  # fail now, not at a top-up in the night
        if len(self.live) >= LIVE_JOBS:
            raise MeshError(f"{LIVE_JOBS:,} jobs are unfinished, which is the limit. Wait for some to end.")
        job_id = job_id or self.system.clock.random(6).hex()
        if self.store.has(job_id):
            raise InputError(f"There is already a job {job_id}.")
        if spec.resume is not None:
            earlier = self.find(spec.resume.strip().lower(), owner)
            if earlier.ended_ms is None:
                raise MeshError(f"Job {earlier.id} has not ended. Try `meshctl wait {earlier.id}` first.")
            checkpoints.require_snapshot(self.context, earlier)
            spec = spec.model_copy(update={"resume": earlier.id})
        if spec.out:
            self.system.files.make_folder(Path(spec.out))  # fail now, not after the job was paid for
        job = Job(job_id, spec, spec.has_secrets, self.system.clock.now_ms(), owner=owner)
        live = self.runner.launch(job)
        self.store.add(job)
        if inputs is not None:
            self.store.save_manifest(job.id, "inputs", inputs)
        return live

    async def sweep(
        self,
        spec: JobSpec,
        grid: Sequence[Params],
        job_id: str | None = None,
        inputs: Manifest | None = None,
        owner: str | None = None,
        *,
        fresh: bool = False,
        out: str | None = None,
        grid_file: str | None = None,
    ) -> LiveJob:
        """It goes on from an earlier run of the same sweep. If that one is still live, it is the answer."""
        await self.system.compute(partial(check_grid, spec, grid))
        if spec.dir and inputs is None:
            results = Path(spec.out) if spec.out else None
            inputs = await self.system.files.snapshot(Path(spec.dir), self.context.snapshots, results)
        trials, out = self.context.trials, out or spec.out
        not_inputs = {(grid_file or "").encode(), *await own_logs(self.context, spec, inputs)}
        identity = identity_of(spec, inputs, out, not_inputs, owner)
        earlier = self.find(last) if (last := trials.latest(identity)) else None
        if earlier and earlier.ended_ms is None:
            same = [trial.params for trial in trials.all(earlier.id)] == list(grid)
            if same and not fresh and not earlier.cancelling:
                return self.live[earlier.id]
            if out:
                raise _still_writing(earlier)
        for other in (live.job for live in self.live.values() if spec.out and not live.parent):
            if other.spec.parallel and other.spec.out == spec.out and other.ended_ms is None:
                raise _still_writing(other)
        # With no folder to complete, a sweep that ended well leaves nothing to go on with.
        going_on = earlier and earlier.ended_ms and not fresh and (out or earlier.state != "succeeded")
        live = self.submit(spec, job_id, inputs, owner)
        if done := trials.add(live.job.id, identity, grid, last if going_on else None):
            live.emit_event(
                "reused", f"{done} of {counted(len(grid), 'trial')} succeeded before; --fresh runs them again"
            )
        return live

    def paying(self) -> Funds:
        if self.funds:
            return self.funds
        if self.system.mesh.token:
            raise MeshError("You have no wallet on this network. Run `meshctl wallet create`, or `import`.")
        raise MeshError(f"Network {self.system.mesh.name} is free, so there is no wallet.")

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
            ("new_host_limit", min(self.context.spend_limit(job.spec), self.context.lock_limit(job.spec))),
        ):
            if (new := changes[name]) is not None and now is not None and new <= now:
                raise InputError(
                    f"--{name.replace('_', '-')} is the new total, and it is {format_usdc(now)} already. "
                    f"To add {format_usdc(new)}, give {format_usdc(now + new)}."
                )
        if job.owner and budget:
            self.team.require(job.owner, budget - (job.spec.budget or 0))
        raised = {name: new for name, new in changes.items() if new is not None}
        for each in (live, *live.members):
            each.job.spec = each.job.spec.model_copy(update=raised)
            self.store.save_spec(each.job)
        self.context.budgets[job.id] = job.spec.budget or 0
        await self.system.db.flush()
        for each in (live, *live.members):
            each.request_review()
        with trio.move_on_after(1):  # so that the answer shows the job resumed
            while live.pause and not live.ended.is_set():
                await live.log.grown.wait()

    def find(self, prefix: str, owner: str | None = None) -> Job:
        live = None if owner else self.live.get(prefix)
        job = live.job if live else self.store.find(prefix, owner)
        return self.live[job.id].job if job.id in self.live else job

    async def wait(self, job_id: str) -> Job:
        if live := self.live.get(job_id):
            await live.ended.wait()
            return live.job
        return self.store.find(job_id)

    async def cancel(self, job_id: str) -> Job:
        if live := self.live.get(job_id):
            live.cancel()
            self.store.save(live.job)
            await self.system.db.flush()
        return await self.wait(job_id)

    async def read_log(
        self, job_id: str, *, follow: bool, tail: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """The log's bytes from the start, or about the last `tail`. Each reader has its own pace."""
        live = self.live.get(job_id)
        with closing(self.system.files.open_log(self.context.log(job_id))) as file:
            offset = 0 if tail is None else await JobLog(file).frame_near(file.size - tail)
            if offset:
                yield frame(EVENT, b'{"event":"skipped","message":null,"bytes":%d}' % offset)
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

    async def export(self, job: Job, folder: JobFolder = "output") -> tuple[Path, Manifest]:
        """The files, and the store that has them. A job that is running gives what it has so far."""
        live, context = self.live.get(job.id), self.context
        if folder == "checkpoint":
            return await self._export_checkpoint(job, live)
        if folder == "work" and job.spec.parallel and not job.ended_ms:
            raise InputError(
                f"Sweep {job.id} is still running. Fetch its trials' other files once it has ended."
            )
        if live and not (job.ended_ms or job.spec.parallel):
            try:
                return context.snapshots, await files_so_far(context, live, folder)
            except MeshError:
                with trio.move_on_after(0 if job.state == "queued" else ENDING_S):
                    await live.ended.wait()
                if not job.ended_ms:
                    raise
        if folder == "output":
            await collect_late(context, job)
            return context.results, await self.runner.outputs(job)
        if (kept := await fetch_kept(context, job, "work")) is None:
            raise InputError(f"Job {job.id} left no files in its working directory beside its outputs.")
        return context.snapshots, kept

    async def _export_checkpoint(self, job: Job, live: LiveJob | None) -> tuple[Path, Manifest]:
        context = self.context
        if job.state == "succeeded" and (kept := await fetch_kept(context, job, "checkpoint")):
            return context.snapshots, kept
        saver = next((each.job for each in live.members if each.job.checkpoint_ms), job) if live else job
        return context.checkpoints(saver.id), split(checkpoints.require_snapshot(context, saver)).checkpoint

    def bundle(self, job: Job) -> Json:
        attempts = []
        for terms in (row.terms for row in self.ledger.leases_of(job.id)):
            receipts, verdicts = self.ledger.paid_receipts(terms.lease), self.ledger.verdicts(terms.lease)
            signed_digests = (
                {unpack(Receipt, signed.body).trials for signed, _ in receipts} if verdicts else ()
            )
            attempts.append(
                AttemptEvidence(
                    award=terms.signed,
                    extension=terms.extension,
                    receipts=tuple(receipts),
                    verdicts=covered(verdicts, signed_digests),
                )
            )
        return make_bundle(self.system.mesh, self.system.identity, job.root, attempts)

    async def _tidy(self) -> None:
        while True:
            files, unfinished = self.system.files, self.store.unfinished()
            with suppress(FileError):
                for inputs in filter(None, (self.store.manifest(job.id, "inputs") for job in unfinished)):
                    await files.missing(self.context.snapshots, inputs.contents)  # which marks them as used
                await files.prune(self.context.snapshots, KEEP_SNAPSHOTS_S)
                await files.prune(self.context.results / PARTS, 86_400)
                if not any(self.context.upload_of(job) for job in unfinished):
                    await files.prune(self.context.uploads, KEEP_SNAPSHOTS_S)
            await trio.sleep(86_400)


@asynccontextmanager
async def open_agent(
    system: System,
    wallet: Wallet | None,
    preferences: Preferences,
    contacts: Sequence[Contact],
    gateway: Gateway,
    cloud: Cloud,
) -> AsyncIterator[Agent]:
    async with trio.open_nursery() as nursery:
        yield Agent(system, wallet, preferences, contacts, nursery, gateway, cloud)
        nursery.cancel_scope.cancel()
