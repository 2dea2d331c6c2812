"""A job's files once it has ended: those that the agent holds, and those that are still on its host."""

from typing import Literal

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.market.job_state import State
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.live_access import fetch_folder_with_retries
from meshpeer.peer.buyer.job.model import Job
from meshpeer.peer.buyer.steps.checkpoints import snapshot_of
from meshpeer.peer.buyer.steps.reconnect import abandon
from meshpeer.peer.buyer.workloads.group import merge_outputs
from meshpeer.peer.folders.layout import Delivery
from meshpeer.peer.folders.snapshot import split
from meshpeer.protocol.codec import digest, pack
from meshpeer.protocol.leases import Ending, Kept, add_up_kept
from meshpeer.protocol.manifest import Manifest, assemble, moved_under
from meshpeer.protocol.messages import JobFolder
from meshpeer.protocol.text import counted, format_bytes


def last_ending(context: BuyerContext, job: Job) -> tuple[LeaseTerms, Ending] | None:
    """How the last attempt that started came to its end, if its host said."""
    started = [row.terms for row in context.ledger.leases_of(job.id) if row.started_ms]
    receipt = context.ledger.last_receipt(started[-1].lease) if started else None
    return (started[-1], receipt.ending) if receipt and receipt.ending else None


def delivery_of(job: Job, state: State, folder: JobFolder = "output") -> Delivery:
    """The files of a job that failed may be empty or cut short, so they replace none of the user's."""
    is_sweep = bool(job.spec.parallel) and job.id == job.root
    went_wrong = state == "failed" or (state == "cancelled" and not job.spec.port)  # a service ends so
    return Delivery(job.id, is_sweep or folder == "checkpoint" or not went_wrong, is_sweep)


async def collect_late(context: BuyerContext, job: Job) -> None:
    """Ask the host for outputs that the agent could not store when the job ended."""
    if job.spec.parallel or not (found := last_ending(context, job)) or not found[1].outputs:
        return
    (terms, ending), held = found, context.store.manifest(job.id, "outputs")
    if held and digest(pack(held)) == ending.outputs:
        return
    manifest = await fetch_folder_with_retries(context, job, terms, context.results, expected=ending.outputs)
    context.store.save_manifest(job.id, "outputs", manifest)
    await context.system.db.flush()
    context.market.nursery.start_soon(abandon, context, terms, 0)


async def salvage_from_snapshot(context: BuyerContext, job: Job) -> None:
    """Give a job that did not succeed the outputs in its last snapshot, if its last host gave none."""
    found, snapshot, layout = last_ending(context, job), snapshot_of(context, job), job.spec.layout
    if snapshot is None or (found and found[1].outputs):
        return
    checkpoint, output, work = split(snapshot)
    held = context.store.manifest(job.id, "outputs") or Manifest()
    entries = [*output.entries, *work.entries]
    if layout.collect_changes and not (output.files or layout.outputs):
        if layout.checkpoint:
            entries += moved_under(layout.checkpoint.encode(), checkpoint.entries)
        elif not (work.files or held.files):
            entries += checkpoint.entries
    saved = assemble(entry.model_copy(update={"mtime_ns": 0}) for entry in entries)
    # The nodes of a job give their own outputs, which are newer than any snapshot.
    first, second = (held, saved) if job.spec.has_members else (saved, held)
    if saved.files:
        await context.system.files.share(context.checkpoints(job.id), context.results, saved.contents)
        context.store.save_manifest(
            job.id, "outputs", assemble([*first.entries, *second.entries], held.left_out)
        )


def _leases_with_kept_files(context: BuyerContext, job: Job) -> list[tuple[str, LeaseTerms, Ending]]:
    """The leases whose hosts may keep files of the job, each with a name for its folder."""
    members = context.store.members(job.id) if job.spec.has_members and job.id == job.root else [job]
    noun = "node" if job.spec.nodes > 1 else "lease" if job.spec.parallel else "replica"
    numbered = enumerate(members[-job.spec.nodes :]) if job.spec.nodes > 1 else enumerate(members, 1)
    return [
        (f"{noun}-{number}", *found) for number, each in numbered if (found := last_ending(context, each))
    ]


def kept_on_hosts(context: BuyerContext, job: Job) -> list[Kept]:
    """What the job wrote beside its outputs, summed over its hosts."""
    return add_up_kept(kept for _, _, ending in _leases_with_kept_files(context, job) for kept in ending.kept)


def describe_kept(job: Job, kept: Kept) -> str:
    place = "its working directory" if kept.folder == "work" else "$MESH_CHECKPOINT"
    option = "--workdir" if kept.folder == "work" else "--checkpoint"
    return (
        f"the job left {counted(kept.files, 'file')} ({format_bytes(kept.size)}) in {place}, "
        f"which its host keeps for up to 24 hours: meshctl fetch {job.id} {option} --out DIR"
    )


async def fetch_kept(
    context: BuyerContext, job: Job, folder: Literal["work", "checkpoint"]
) -> Manifest | None:
    """Into the store of snapshots, which is pruned. None if the job left nothing there."""
    found = [
        (name, await fetch_folder_with_retries(context, job, terms, context.snapshots, folder))
        for name, terms, ending in _leases_with_kept_files(context, job)
        if any(kept.folder == folder for kept in ending.kept)
    ]
    return merge_outputs(found) if found else None
