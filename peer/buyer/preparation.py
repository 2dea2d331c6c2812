"""From the award to the start: verify, fund, pull, upload. Nothing is owed for any of it."""

from pathlib import Path

import trio

from meshpeer.ledger.receipts import Deal, Tally
from meshpeer.peer.buyer.checkpoints import restore
from meshpeer.peer.buyer.desk import Desk
from meshpeer.peer.buyer.funds import START_ABOVE_MS, Funds
from meshpeer.peer.buyer.jobs import LiveJob
from meshpeer.peer.link import Link
from meshpeer.peer.transfer.exchange import Shipment
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, PeerFault
from meshpeer.protocol.messages import (
    BadImage,
    Done,
    Pull,
    Pulling,
)


async def prepare(desk: Desk, live: LiveJob, deal: Deal, link: Link) -> None:
    if desk.funds and deal.channel:
        await desk.floor.proofs.demand(link, deal, live)
        desk.funds.draw(Tally.start(deal), desk.new_host_limit(live.job.spec))
        await _fund(desk.funds, live, deal)


async def deliver(desk: Desk, live: LiveJob, deal: Deal, link: Link) -> Shipment | None:
    """Returns the upload if it is still to be confirmed: `Start` can go behind it, a round trip sooner."""
    spec, upload = live.job.spec, None
    if live.inputs and spec.dir:
        files, progress = desk.floor.world.files, live.progress("uploaded")
        upload = Shipment(link, files, live.inputs, Path(spec.dir), desk.snapshots, progress)
    if deal.bid.runtime == "container":
        await link.send(Pull(image=spec.image, login=spec.registry_login))
        if upload and upload.is_brief:
            await upload.offer()
        await _await_image(live, link)
    if upload:
        await upload.send()
        if not (live.job.checkpoint_ms or deal.award.prepay):  # no money goes to a host that may yet say no
            return upload
        await upload.confirm()
    await restore(desk, live, link)
    return None


async def _fund(funds: Funds, live: LiveJob, deal: Deal) -> None:
    wanted_ms, least_ms = deal.prepaid_ms + START_ABOVE_MS, max(deal.prepaid_ms, deal.credit_ms)
    if funds.shortfall(deal, wanted_ms) <= 0:
        return
    live.tell("funding", "funding the payment channel")
    try:
        await funds.top_up(deal, wanted_ms)
    except MeshError:
        if funds.shortfall(deal, least_ms) > 0:
            raise


async def _await_image(live: LiveJob, link: Link) -> None:
    spec, show = live.job.spec, live.progress("pulled")
    with trio.move_on_after(limits.PULL_S + limits.REPLY_S):
        while True:
            match await link.receive(Pulling, BadImage, Done):
                case Pulling(done=done, total=total) if total:
                    show(done, total)
                case BadImage(reason=reason) if spec.image:
                    raise MeshError(f"Cannot use image {spec.image}: {reason}.")
                case BadImage(reason=reason):
                    raise PeerFault(f"its default image is unusable: {reason}")
                case Done():
                    return
    raise LinkLost("the pull was too slow")
