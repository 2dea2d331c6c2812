"""The buyer's copy of a job's checkpoint. A new one replaces it only when all of it is on disk."""

from contextlib import suppress

import trio

from meshpeer.ledger.receipts import Deal
from meshpeer.peer.bell import Bell
from meshpeer.peer.buyer.desk import Desk
from meshpeer.peer.buyer.jobs import Job, LiveJob
from meshpeer.peer.link import Link
from meshpeer.peer.transfer.exchange import Shipment, receive_folder
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, pack
from meshpeer.protocol.errors import FileError, InputError, LinkLost, PeerError, Refused
from meshpeer.protocol.manifest import Entry, Manifest, assemble
from meshpeer.protocol.messages import Done, FetchCheckpoint, Folder, Restore, Saved

RETRY_S, LAST_TRIES = 2, 5
WARNINGS = 20  # for one attempt, or a host could fill the log


class Unrestored(PeerError):
    """Perhaps the fault of the checkpoint, or of the host that it came from."""


class Copier:
    """For one attempt. No other attempt's host is ever asked, so one that comes back late changes nothing."""

    def __init__(self, desk: Desk, live: LiveJob, deal: Deal) -> None:
        self.silence = trio.CancelScope()  # the wait for the host's next word on the lease
        self._warnings = 0
        self._desk = desk
        self._live = live
        self._deal = deal
        self._announced: bytes | None = None
        self._answered: bytes | None = None
        self._news = Bell()

    @property
    def copying(self) -> bool:
        return self._announced != self._answered

    def _moving(self, done: int, total: int) -> None:
        """On a slow link a checkpoint holds heartbeats up."""
        self.silence.deadline += (total - done) / limits.SLOWEST_BYTES_A_SECOND

    def _warn(self, message: str) -> None:
        self._warnings += 1
        if self._warnings <= WARNINGS:
            self._live.tell("warning", message)

    def hear(self, saved: Saved) -> bool:
        """Returns whether the job has saved something new."""
        if saved.problem:
            self._warn(f"the host cannot copy the checkpoint: {saved.problem}")
        before, self._announced = self._announced, saved.digest
        self._news.ring()
        return saved.digest != before

    async def follow(self) -> None:
        while True:
            await self._news.until(lambda: self.copying)
            if not await self._try(self._announced):
                await trio.sleep(RETRY_S)

    async def finish(self, last: bytes | None) -> None:
        for _ in range(LAST_TRIES):
            if last in (None, self._answered) or await self._try(last):
                return
            await trio.sleep(RETRY_S)

    async def _try(self, announced: bytes | None) -> bool:
        try:
            await self._fetch()
        except LinkLost:
            return False
        except (PeerError, FileError) as error:
            self._warn(f"a checkpoint could not be copied, so the one before it stands: {error}")
            if isinstance(error, FileError):
                await trio.sleep(30 * RETRY_S)
                return False
        self._answered = announced
        return True

    async def _fetch(self) -> None:
        desk, job, floor = self._desk, self._live.job, self._desk.floor
        held = desk.store.manifest(job.id, "checkpoint")
        request = FetchCheckpoint(lease=self._deal.lease, held=digest(pack(held)) if held else None)
        answer: Folder | Done
        link, answer = await floor.links.begin(
            floor.directory.contact(self._deal.provider), request, Folder, Done
        )
        try:
            if isinstance(answer, Folder):
                files, store, beside = floor.world.files, desk.checkpoints(job.id), held or Manifest()
                manifest = await receive_folder(
                    link, files, answer, store, durable=True, beside=beside, progress=self._moving
                )
                await _adopt(desk, job, manifest)
                self._live.tell("checkpoint", bytes=job.checkpoint_bytes)
                await link.send(Done())
        except BaseException:
            link.close()
            raise
        floor.links.give_back(link)


async def _adopt(desk: Desk, job: Job, manifest: Manifest) -> None:
    world = desk.floor.world
    job.checkpoint_ms, job.checkpoint_bytes = world.clock.now_ms(), manifest.size
    desk.store.save_manifest(job.id, "checkpoint", manifest)
    desk.store.save(job)
    await world.db.flush()  # before the files of the one before it go
    await world.files.retain(desk.checkpoints(job.id), manifest)


async def restore(desk: Desk, live: LiveJob, link: Link) -> None:
    if live.job.checkpoint_ms and (manifest := desk.store.manifest(live.job.id, "checkpoint")):
        store = desk.checkpoints(live.job.id)
        await link.send(Restore())
        try:
            await Shipment(
                link, desk.floor.world.files, manifest, store, store, live.progress("restored")
            ).complete()
        except Refused as error:
            raise Unrestored(f"it could not restore the checkpoint: {error}") from None


def checkpoint_of(desk: Desk, job: Job) -> Manifest:
    if not (job.checkpoint_ms and (manifest := desk.store.manifest(job.id, "checkpoint"))):
        why = (
            "one is deleted when its job succeeds"
            if job.state == "succeeded"
            else "it saved none under $MESH_CHECKPOINT"
        )
        raise InputError(f"Job {job.id} has no checkpoint: {why}.")
    return manifest


async def inherit(desk: Desk, job: Job, earlier: Job) -> None:
    manifest = checkpoint_of(desk, earlier)
    await desk.floor.world.files.share(
        desk.checkpoints(earlier.id), desk.checkpoints(job.id), manifest.contents
    )
    await _adopt(desk, job, manifest)


async def gather(desk: Desk, job: Job, nodes: list[Job]) -> None:
    """Make the job's checkpoint what a shared folder would hold. Where two wrote a file, the first wins."""

    def files_of(each: Job) -> dict[bytes, Entry]:
        manifest = desk.store.manifest(each.id, "checkpoint") or Manifest()
        return {entry.path: entry for entry in manifest.entries}

    before, changed, removed = files_of(job), list[Entry](), set[bytes]()
    savers = [node for node in nodes if node.checkpoint_ms]
    for node in savers:
        theirs = files_of(node)
        new = [entry for path, entry in theirs.items() if before.get(path) != entry]
        contents = Manifest.model_construct(entries=tuple(new)).contents
        await desk.floor.world.files.share(desk.checkpoints(node.id), desk.checkpoints(job.id), contents)
        changed += new
        removed |= before.keys() - theirs.keys()
    for node in savers:  # in the commit that adopts theirs, or a restart would merge them a second time
        _forget(desk, node)
    if changed or removed:
        await _adopt(
            desk, job, assemble([*changed, *(e for path, e in before.items() if path not in removed)])
        )
    for node in nodes:
        await discard(desk, node)


def _forget(desk: Desk, job: Job) -> None:
    job.checkpoint_ms = job.checkpoint_bytes = None
    desk.store.drop_manifest(job.id, "checkpoint")
    desk.store.save(job)


async def discard(desk: Desk, job: Job) -> None:
    """Once the job's end is on disk. With no checkpoint, there may be parts of a first one."""
    if job.checkpoint_ms:
        _forget(desk, job)
        await desk.floor.world.db.flush()
    with suppress(FileError):
        await desk.floor.world.files.remove(desk.checkpoints(job.id))
