"""The buyer's two snapshots of a job: the latest and the one before. A new one counts once it is on disk."""

from contextlib import suppress

import trio

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import Job, LiveJob
from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.folders.snapshot import has_only_logs, latest_step, saved_files, without_work
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.transfer.folder_sync import FolderSender, receive_folder
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, pack
from meshpeer.protocol.errors import FileError, InputError, LinkLost, PeerError, Refused
from meshpeer.protocol.manifest import Entry, Manifest, assemble
from meshpeer.protocol.messages import Done, FetchCheckpoint, Folder, Restore, Saved
from meshpeer.protocol.text import format_duration

RETRY_S, LAST_TRIES = 2, 5
WARNINGS = 20  # for one attempt, or a host could fill the log


class Unrestored(PeerError):
    """Perhaps the fault of the checkpoint, or of the host that it came from."""


class CheckpointFetcher:
    """For one attempt. No other attempt's host is ever asked, so one that comes back late changes nothing."""

    def __init__(self, context: BuyerContext, live: LiveJob, terms: LeaseTerms) -> None:
        self.silence = trio.CancelScope()  # the wait for the host's next word on the lease
        self.has_new_save = False  # whether this attempt has got further than the snapshot that it was given
        self._warnings = 0
        self._context = context
        self._live = live
        self._terms = terms
        self._hosts_problem: str | None = None
        self._announced: bytes | None = None
        self._answered: bytes | None = None
        self._news = Notifier()

    @property
    def copying(self) -> bool:
        return self._announced != self._answered

    def _moving(self, done: int, total: int) -> None:
        """On a slow link a checkpoint holds heartbeats up."""
        self.silence.deadline += (total - done) / limits.SLOWEST_BYTES_A_SECOND

    def _report(self, problem: str | None) -> None:
        job = self._live.job
        if problem == job.checkpoint_problem:
            return
        for each in (self._live, self._live.parent):
            if each:
                each.job.checkpoint_problem = problem
                self._context.store.save(each.job)
        if problem:
            self._warn(f"there is no new copy of the checkpoint: {problem}")

    def _warn(self, message: str) -> None:
        self._warnings += 1
        if self._warnings <= WARNINGS:
            self._live.emit_event("warning", message)

    def on_saved(self, saved: Saved) -> bool:
        """Returns whether the job has saved something new."""
        self._hosts_problem = saved.problem
        self._report(saved.problem)
        before, self._announced = self._announced, saved.digest
        self._news.notify_all()
        return saved.digest != before

    async def follow(self) -> None:
        while True:
            await self._news.until(lambda: self.copying)
            with suppress(LinkLost):
                if await self._try(self._announced):
                    continue
            await trio.sleep(RETRY_S)

    async def finish(self, last: bytes | None) -> None:
        """Raises LinkLost if the host is out of reach, so that it is redialled for its last save."""
        for tries_left in reversed(range(LAST_TRIES)):
            try:
                if last in (None, self._answered) or await self._try(last):
                    return
            except LinkLost:
                if not tries_left:
                    raise
            await trio.sleep(RETRY_S)

    async def _try(self, announced: bytes | None) -> bool:
        try:
            await self._fetch()
        except LinkLost:
            raise
        except (PeerError, FileError) as error:
            self._report(f"it could not be fetched: {error}")
            if isinstance(error, FileError):
                await trio.sleep(30 * RETRY_S)
                return False
        self._answered = announced
        return True

    async def _fetch(self) -> None:
        context, job, market = self._context, self._live.job, self._context.market
        held = context.store.manifest(job.id, "checkpoint")
        request = FetchCheckpoint(lease=self._terms.lease, held=digest(pack(held)) if held else None)
        answer: Folder | Done
        link, answer = await market.links.begin(
            market.directory.contact(self._terms.provider), request, Folder, Done
        )
        try:
            if isinstance(answer, Folder):
                files, store, beside = (
                    market.system.files,
                    context.checkpoints(job.id),
                    _held_entries(context, job),
                )
                manifest = await receive_folder(
                    link, files, answer, store, durable=True, beside=beside, progress=self._moving
                )
                await self._take(manifest)
                await link.send(Done())
        except BaseException:
            link.close()
            raise
        market.links.give_back(link)

    async def _take(self, manifest: Manifest) -> None:
        context, job = self._context, self._live.job
        before = snapshot_of(context, job) or Manifest()
        self.has_new_save |= bool(saved_files(manifest) - saved_files(before))
        await _adopt(context, job, manifest)
        self._report(self._hosts_problem)
        for note in manifest.left_out if manifest.left_out != before.left_out else ():
            self._warn(f"not in the copy of the checkpoint: {note}")
        self._live.emit_event("checkpoint", bytes=job.checkpoint_bytes)


def snapshot_of(context: BuyerContext, job: Job) -> Manifest | None:
    return context.store.manifest(job.id, "checkpoint") if job.checkpoint_ms else None


def _held_entries(context: BuyerContext, job: Job) -> list[Entry]:
    held = context.store.manifest(job.id, "checkpoint"), context.store.manifest(job.id, "earlier_checkpoint")
    return [entry for manifest in held if manifest for entry in manifest.entries]


def _set_latest(context: BuyerContext, job: Job, manifest: Manifest, copied_ms: int | None) -> None:
    job.checkpoint_ms, job.checkpoint_bytes = copied_ms, manifest.size if copied_ms else None
    context.store.save_manifest(job.id, "checkpoint", manifest)
    context.store.save(job)


def _set_earlier(context: BuyerContext, job: Job, manifest: Manifest, copied_ms: int | None) -> None:
    """An empty one, with no time, stands for the job's beginning."""
    job.earlier_ms = copied_ms
    context.store.save_manifest(job.id, "earlier_checkpoint", manifest)


async def _adopt(context: BuyerContext, job: Job, manifest: Manifest) -> None:
    """The latest becomes the earlier one, unless the new one differs from it only in its logs."""
    system, latest = context.system, snapshot_of(context, job) or Manifest()
    if saved_files(manifest) - saved_files(latest):
        job.fell_back = False
        _set_earlier(context, job, latest, job.checkpoint_ms)
    _set_latest(context, job, manifest, system.clock.now_ms())
    await system.db.flush()  # before the files of the oldest go
    held = Manifest.model_construct(entries=tuple(_held_entries(context, job)))
    await system.files.retain(context.checkpoints(job.id), held)


def swap_snapshots(context: BuyerContext, job: Job) -> bool:
    """Make the earlier snapshot the one to resume from, and the other way round. False if there is none."""
    if (earlier := context.store.manifest(job.id, "earlier_checkpoint")) is None:
        return False
    earlier_ms = job.earlier_ms
    _set_earlier(context, job, snapshot_of(context, job) or Manifest(), job.checkpoint_ms)
    _set_latest(context, job, earlier, earlier_ms)
    return True


def undo_fall_back(context: BuyerContext, job: Job) -> None:
    """For a job that ends with no new save since it went back one. The later save is then its best."""
    if job.fell_back:
        job.fell_back = False
        swap_snapshots(context, job)


def starting_point(context: BuyerContext, job: Job) -> str:
    """Where its next attempt starts, in words."""
    snapshot = snapshot_of(context, job)
    if not (snapshot and job.checkpoint_ms):
        return "from the beginning"
    if has_only_logs(snapshot):
        return "with its logs, since it had completed no save"
    age_ms = max(context.system.clock.now_ms() - job.checkpoint_ms, 0)
    return f"from its checkpoint, copied {format_duration(age_ms)} ago"


async def restore(context: BuyerContext, live: LiveJob, link: Link) -> None:
    if manifest := snapshot_of(context, live.job):
        store = context.checkpoints(live.job.id)
        await link.send(Restore(layout=live.job.spec.layout))
        try:
            await FolderSender(
                link, context.system.files, manifest, store, store, live.progress("restored")
            ).complete()
        except Refused as error:
            raise Unrestored(f"it could not restore the checkpoint: {error}") from None


def require_snapshot(context: BuyerContext, job: Job) -> Manifest:
    if (manifest := snapshot_of(context, job)) is None:
        why = (
            "it succeeded, and its host keeps nothing from $MESH_CHECKPOINT"
            if job.state == "succeeded"
            else f"it completed no save under {job.spec.checkpoint or '$MESH_CHECKPOINT'}"
        )
        raise InputError(f"Job {job.id} has no checkpoint: {why}.")
    return manifest


def _edited_since(before: Manifest | None, now: Manifest | None) -> set[bytes]:
    """The files that the user has changed or added between two uploads. They outrank a snapshot's copies."""
    held = {(entry.path, entry.digest) for entry in (before or Manifest()).files}
    return {entry.path for entry in (now or Manifest()).files if (entry.path, entry.digest) not in held}


async def inherit(context: BuyerContext, job: Job, source: Job, upload: Manifest | None) -> None:
    """Start `job` from the snapshots of `source`. The user asked to resume, so never from the beginning."""
    latest = require_snapshot(context, source)
    both = Manifest.model_construct(entries=tuple(_held_entries(context, source)))
    await context.system.files.share(
        context.checkpoints(source.id), context.checkpoints(job.id), both.contents
    )
    edited = _edited_since(context.store.manifest(source.id, "inputs"), upload)
    if source.earlier_ms and (earlier := context.store.manifest(source.id, "earlier_checkpoint")):
        _set_earlier(context, job, without_work(earlier, edited), source.earlier_ms)
    _set_latest(context, job, without_work(latest, edited), source.checkpoint_ms)
    await context.system.db.flush()


def _level(context: BuyerContext, nodes: list[Job]) -> None:
    """Where nodes each write a part of a step's folder, go back to the step that all of them have saved."""
    steps = {node.id: latest_step(snapshot_of(context, node) or Manifest()) for node in nodes}
    known = [step for step in steps.values() if step]
    for node in nodes:
        step = steps[node.id]
        is_ahead = step and any(
            other.series == step.series and other.numbers < step.numbers for other in known
        )
        earlier = context.store.manifest(node.id, "earlier_checkpoint")
        if is_ahead and earlier and latest_step(earlier) in known:
            swap_snapshots(context, node)


async def gather(context: BuyerContext, job: Job, nodes: list[Job]) -> None:
    """Make the job's checkpoint what a shared folder would hold. Where two wrote a file, the first wins."""

    def files_of(each: Job) -> dict[bytes, Entry]:
        return {entry.path: entry for entry in (snapshot_of(context, each) or Manifest()).entries}

    before, changed, removed = files_of(job), list[Entry](), set[bytes]()
    savers = [node for node in nodes if node.checkpoint_ms]
    _level(context, [node for node in savers if files_of(node) != before])
    for node in savers:
        theirs = files_of(node)
        new = [entry for path, entry in theirs.items() if before.get(path) != entry]
        contents = Manifest.model_construct(entries=tuple(new)).contents
        await context.system.files.share(context.checkpoints(node.id), context.checkpoints(job.id), contents)
        changed += new
        removed |= before.keys() - theirs.keys()
    for node in savers:  # in the commit that adopts theirs, or a restart would merge them a second time
        _forget(context, node)
    if changed or removed:
        await _adopt(
            context, job, assemble([*changed, *(e for path, e in before.items() if path not in removed)])
        )
    for node in nodes:
        await discard(context, node)


def _forget(context: BuyerContext, job: Job) -> None:
    job.checkpoint_ms = job.checkpoint_bytes = job.earlier_ms = job.checkpoint_problem = None
    context.store.drop_manifest(job.id, "checkpoint")
    context.store.drop_manifest(job.id, "earlier_checkpoint")
    context.store.save(job)


async def discard(context: BuyerContext, job: Job) -> None:
    """Once the job's end is on disk. With no checkpoint, there may be parts of a first one."""
    if job.checkpoint_ms or job.earlier_ms:
        _forget(context, job)
        await context.system.db.flush()
    with suppress(FileError):
        await context.system.files.remove(context.checkpoints(job.id))
