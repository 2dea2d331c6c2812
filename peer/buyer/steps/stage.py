"""Getting a job's image, inputs, files and checkpoint to its host. Nothing is owed for that time."""

from pathlib import Path

import trio

from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.buyer.job.snapshots import SnapshotStore
from meshpeer.peer.buyer.lease import BuyerLease
from meshpeer.peer.buyer.paths import BuyerPaths
from meshpeer.peer.interfaces.files import Files
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.transfer.folder_sync import FolderSender, Progress
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, PeerError, PeerFault, Refused
from meshpeer.protocol.messages import Done, Download, Input, Pull, Pulling, Restore, Unsuitable, Unusable

NO_REASON = "no reason was given"


class Unrestored(PeerError):
    """The host could not restore the checkpoint. The fault may lie with the host that saved it."""


class HostUnsuitable(Refused):
    """The host cannot or may not run the job's image. That is no failure of the host."""

    def __init__(self, answer: Unsuitable) -> None:
        super().__init__(answer.reason)
        self.wrong_architecture = answer.wrong_architecture


class Stager:
    def __init__(self, files: Files, paths: BuyerPaths, snapshots: SnapshotStore) -> None:
        self._files = files
        self._paths = paths
        self._snapshots = snapshots

    async def stage(self, lease: BuyerLease, link: Link) -> FolderSender | None:
        """Send all that the job needs. Returns the upload if the host has still to confirm it.

        `Start` can then follow the files at once, which saves a round trip.
        """
        live, terms = lease.live, lease.terms
        upload = self._upload(live, link)
        if terms.bid.runtime_kind.needs_image:
            await _pull_image(live, link, upload)
        if live.job.spec.inputs:
            await _download_inputs(live, link)
        if upload:
            await upload.send()
            # No money goes to a host that may yet refuse, and no node starts before all of them can.
            must_confirm = terms.scheme.pays_at_start or terms.award.traits.has_peer_nodes
            if not (must_confirm or live.job.checkpoint_ms):
                return upload
            await upload.confirm()
        await self._restore(live, link)
        return None

    def _upload(self, live: LiveJob, link: Link) -> FolderSender | None:
        if not live.inputs:
            return None
        cache = self._paths.snapshots
        folder = Path(live.job.spec.dir or cache)
        return FolderSender(link, self._files, live.inputs, folder, cache, live.events.progress("uploaded"))

    async def _restore(self, live: LiveJob, link: Link) -> None:
        snapshot = self._snapshots.latest(live.job)
        if not snapshot:
            return
        store = self._snapshots.folder(live.job)
        await link.send(Restore(layout=live.job.spec.layout))
        sender = FolderSender(link, self._files, snapshot, store, store, live.events.progress("restored"))
        try:
            await sender.complete()
        except Refused as error:
            raise Unrestored(f"it could not restore the checkpoint: {error}") from None


async def _pull_image(live: LiveJob, link: Link, upload: FolderSender | None) -> None:
    spec = live.job.spec
    await link.send(Pull(image=spec.image, login=spec.registry_login, uses_default_command=not spec.command))
    if upload and upload.is_brief and not spec.inputs:  # its manifest can cross during the pull
        await upload.offer()
    problem = await _wait_for_host(link, live.events.progress("pulled"), limits.PULL_S)
    if problem is None:
        return
    reason = problem.reason or NO_REASON
    if not spec.image:
        raise PeerFault(f"its default image is unusable: {reason}")
    if isinstance(problem, Unsuitable):
        raise HostUnsuitable(problem)
    raise MeshError(f"Cannot use image {spec.image}: {reason}.")


async def _download_inputs(live: LiveJob, link: Link) -> None:
    spec = live.job.spec
    inputs = tuple(Input(url=url, path=path.encode()) for path, url in spec.inputs.items())
    await link.send(Download(inputs=inputs, env=spec.environment))
    problem = await _wait_for_host(link, live.events.progress("the host downloaded"), limits.DOWNLOAD_S)
    if problem:
        raise MeshError(f"Cannot download {problem.reason or NO_REASON}.")


async def _wait_for_host(
    link: Link, show_progress: Progress, within_s: float
) -> Unusable | Unsuitable | None:
    """Wait while the host fetches something. Returns its answer if it could not."""
    with trio.move_on_after(within_s + limits.REPLY_S):
        while True:
            match await link.receive(Pulling, Unusable, Unsuitable, Done):
                case Pulling(done=done, total=total) if total:
                    show_progress(done, total)
                case Unusable() | Unsuitable() as problem:
                    return problem
                case Done():
                    return None
    raise LinkLost("its download was too slow")
