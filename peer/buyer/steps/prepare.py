"""Before the start: fund the channel, and deliver the image and the files. Nothing is owed for it."""

from pathlib import Path

import trio

from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.model import LiveJob
from meshpeer.peer.buyer.payments.channels import START_ABOVE_MS, Funds
from meshpeer.peer.buyer.steps.checkpoints import restore
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.transfer.folder_sync import FolderSender, Progress
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, PeerFault
from meshpeer.protocol.messages import (
    Done,
    Download,
    Input,
    Pull,
    Pulling,
    Unusable,
)


async def deliver(context: BuyerContext, live: LiveJob, terms: LeaseTerms, link: Link) -> FolderSender | None:
    """Returns the upload if it is still to be confirmed: `Start` can go behind it, a round trip sooner."""
    spec, upload = live.job.spec, None
    if live.inputs:
        files, progress = context.system.files, live.progress("uploaded")
        upload = FolderSender(
            link, files, live.inputs, Path(spec.dir or context.snapshots), context.snapshots, progress
        )
    if terms.bid.runtime_kind.needs_image:
        await link.send(Pull(image=spec.image, login=spec.registry_login))
        if upload and upload.is_brief and not spec.inputs:
            await upload.offer()
        if unusable := await _await_host(link, live.progress("pulled"), limits.PULL_S):
            if spec.image:
                raise MeshError(f"Cannot use image {spec.image}: {unusable}.")
            raise PeerFault(f"its default image is unusable: {unusable}")
    if spec.inputs:
        inputs = tuple(Input(url=url, path=path.encode()) for path, url in spec.inputs.items())
        await link.send(Download(inputs=inputs, env=spec.environment))
        if unusable := await _await_host(link, live.progress("the host downloaded"), limits.DOWNLOAD_S):
            raise MeshError(f"Cannot download {unusable}.")
    if upload:
        await upload.send()
        # No money goes to a host that may yet say no, and no node starts before all can.
        if not (live.job.checkpoint_ms or terms.scheme.prepayment or terms.award.traits.has_peer_nodes):
            return upload
        await upload.confirm()
    await restore(context, live, link)
    return None


async def fund(funds: Funds, live: LiveJob, terms: LeaseTerms) -> None:
    """Top the channel up, unless it holds enough for the job to start."""
    wanted_ms, least_ms = terms.prepaid_ms + START_ABOVE_MS, max(terms.prepaid_ms, terms.credit_ms)
    if funds.shortfall(terms, wanted_ms) <= 0:
        return
    live.emit_event("funding", "funding the payment channel")
    try:
        await funds.top_up(terms, wanted_ms)
    except MeshError:
        if funds.shortfall(terms, least_ms) > 0:
            raise


async def _await_host(link: Link, show: Progress, within_s: float) -> str | None:
    """While it fetches something. Returns the reason if no host could."""
    with trio.move_on_after(within_s + limits.REPLY_S):
        while True:
            match await link.receive(Pulling, Unusable, Done):
                case Pulling(done=done, total=total) if total:
                    show(done, total)
                case Unusable(reason=reason):
                    return reason or "no reason was given"
                case Done():
                    return None
    raise LinkLost("its download was too slow")
