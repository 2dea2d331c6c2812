"""Looking in on a job while it runs: its outputs so far, and a command beside it."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from pathlib import Path

from meshpeer.ledger.receipts import Deal
from meshpeer.peer.buyer.context import Desk
from meshpeer.peer.buyer.job.model import Job, LiveJob
from meshpeer.peer.buyer.workloads.group import merge_outputs
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.transfer.folder_sync import receive_folder
from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError, MeshError, PeerError
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import Done, Exec, Folder, JobFolder, Peek, Terminal, encode

PEEK_TRIES = 3  # a file that is rewritten on the way spoils one
SCAN_S = 600


async def peek(
    desk: Desk,
    deal: Deal,
    store: Path,
    request: Peek,
    expected: bytes | None = None,
    keep: Callable[[Manifest], Awaitable[None]] | None = None,
) -> Manifest:
    """The host drops a trial's outputs once `keep` has returned."""
    floor = desk.floor
    within_s = SCAN_S if request.trial is None else limits.REPLY_S
    link, offer = await floor.links.begin(
        floor.directory.contact(deal.provider), request, Folder, within_s=within_s
    )
    try:
        manifest = await receive_folder(
            link, floor.world.files, offer, store, durable=expected is not None, expected=expected
        )
        if keep:
            await keep(manifest)
        await link.send(Done())
    except BaseException:
        link.close()
        raise
    floor.links.give_back(link)
    return manifest


def _running(live: LiveJob) -> list[tuple[LiveJob, Deal]]:
    return [(each, each.deal) for each in live.members or [live] if each.deal and each.job.state != "queued"]


def name_of(member: LiveJob) -> str:
    return member.part.label.rstrip(": ").replace(" ", "-")


async def peek_patiently(
    desk: Desk, job: Job, deal: Deal, store: Path, folder: JobFolder = "output", expected: bytes | None = None
) -> Manifest:
    """For a user who is waiting. A failure is a MeshError that names the job."""
    for _ in range(PEEK_TRIES):
        try:
            return await peek(desk, deal, store, Peek(lease=deal.lease, folder=folder), expected)
        except PeerError as error:
            cause = str(error).partition(". ")[0]
    raise MeshError(f"Cannot fetch from the host of job {job.id}: {cause}.")


async def files_so_far(desk: Desk, live: LiveJob, folder: JobFolder) -> Manifest:
    """Into the store of snapshots, which is pruned."""
    if not (running := _running(live)):
        raise MeshError(f"Job {live.job.id} is not running, so it has no outputs yet.")
    found = [
        (name_of(member), await peek_patiently(desk, live.job, deal, desk.snapshots, folder))
        for member, deal in running
    ]
    return merge_outputs(found)


async def enter(
    desk: Desk, live: LiveJob, node: int | None, command: list[str], terminal: Terminal | None
) -> Link:
    """It waits for a job that is still queued."""
    if node is not None and node >= live.job.spec.nodes:
        raise InputError(f"Job {live.job.id} has nodes 0 to {live.job.spec.nodes - 1}.")

    def targets() -> list[Deal]:
        ranked = live.job.spec.nodes > 1 and not live.parent
        return [deal for each, deal in _running(live) if not ranked or name_of(each) == f"node-{node or 0}"]

    await live.log.grown.until(lambda: targets() or live.job.ended_ms)
    if live.job.ended_ms:
        raise MeshError(f"Job {live.job.id} has ended, so there is nothing to run a command in.")
    deal, floor = targets()[0], desk.floor
    request = Exec(lease=deal.lease, command=tuple(command), terminal=terminal)
    if len(encode(request)) > limits.REQUEST_BYTES:
        raise InputError("The command is over 32 KiB. Send the data on its standard input.")
    try:
        with ExitStack() as stack:
            link = stack.enter_context(
                closing(await floor.links.open(floor.directory.contact(deal.provider)))
            )
            await link.send(request)
            await link.receive(Done)
            stack.pop_all()
            return link
    except PeerError as error:
        raise MeshError(f"Cannot run a command in job {live.job.id}: {error}.") from None
