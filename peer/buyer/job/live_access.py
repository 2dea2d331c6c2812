"""Looking in on a job while it runs: its outputs so far, and a command beside it."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from pathlib import Path

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import Job, LiveJob
from meshpeer.peer.buyer.workloads.group import merge_outputs
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.transfer.folder_sync import receive_folder
from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError, MeshError, PeerError
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import Done, Exec, FetchFolder, Folder, JobFolder, Terminal, encode

FETCH_TRIES = 3  # a file that is rewritten on the way spoils one
SCAN_S = 600


async def fetch_folder(
    context: BuyerContext,
    terms: LeaseTerms,
    store: Path,
    request: FetchFolder,
    expected: bytes | None = None,
    keep: Callable[[Manifest], Awaitable[None]] | None = None,
) -> Manifest:
    """The host drops a trial's outputs once `keep` has returned."""
    market = context.market
    within_s = SCAN_S if request.trial is None else limits.REPLY_S
    link, offer = await market.links.begin(
        market.directory.contact(terms.provider), request, Folder, within_s=within_s
    )
    try:
        manifest = await receive_folder(
            link, market.system.files, offer, store, durable=expected is not None, expected=expected
        )
        if keep:
            await keep(manifest)
        await link.send(Done())
    except BaseException:
        link.close()
        raise
    market.links.give_back(link)
    return manifest


def _running(live: LiveJob) -> list[tuple[LiveJob, LeaseTerms]]:
    return [
        (each, each.terms) for each in live.members or [live] if each.terms and each.job.state != "queued"
    ]


def name_of(member: LiveJob) -> str:
    return member.workload.label.rstrip(": ").replace(" ", "-")


async def fetch_folder_with_retries(
    context: BuyerContext,
    job: Job,
    terms: LeaseTerms,
    store: Path,
    folder: JobFolder = "output",
    expected: bytes | None = None,
) -> Manifest:
    """For a user who is waiting. A failure is a MeshError that names the job."""
    for _ in range(FETCH_TRIES):
        try:
            return await fetch_folder(
                context, terms, store, FetchFolder(lease=terms.lease, folder=folder), expected
            )
        except PeerError as error:
            cause = str(error).partition(". ")[0]
    raise MeshError(f"Cannot fetch from the host of job {job.id}: {cause}.")


async def files_so_far(context: BuyerContext, live: LiveJob, folder: JobFolder) -> Manifest:
    """Into the store of snapshots, which is pruned."""
    if not (running := _running(live)):
        raise MeshError(f"Job {live.job.id} is not running, so it has no outputs yet.")
    found = [
        (
            name_of(member),
            await fetch_folder_with_retries(context, live.job, terms, context.snapshots, folder),
        )
        for member, terms in running
    ]
    return merge_outputs(found)


async def enter(
    context: BuyerContext, live: LiveJob, node: int | None, command: list[str], terminal: Terminal | None
) -> Link:
    """It waits for a job that is still queued."""
    if node is not None and node >= live.job.spec.nodes:
        raise InputError(f"Job {live.job.id} has nodes 0 to {live.job.spec.nodes - 1}.")

    def targets() -> list[LeaseTerms]:
        ranked = live.job.spec.nodes > 1 and not live.parent
        return [terms for each, terms in _running(live) if not ranked or name_of(each) == f"node-{node or 0}"]

    await live.log.grown.until(lambda: targets() or live.job.ended_ms)
    if live.job.ended_ms:
        raise MeshError(f"Job {live.job.id} has ended, so there is nothing to run a command in.")
    terms, market = targets()[0], context.market
    request = Exec(lease=terms.lease, command=tuple(command), terminal=terminal)
    if len(encode(request)) > limits.REQUEST_BYTES:
        raise InputError("The command is over 32 KiB. Send the data on its standard input.")
    try:
        with ExitStack() as stack:
            link = stack.enter_context(
                closing(await market.links.open(market.directory.contact(terms.provider)))
            )
            await link.send(request)
            await link.receive(Done)
            stack.pop_all()
            return link
    except PeerError as error:
        raise MeshError(f"Cannot run a command in job {live.job.id}: {error}.") from None
