"""From the award to the start: challenge, image and files. None of it is billed, so all of it is bounded."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.plan import plan_for
from meshpeer.gpu.proof.prover_group import Team
from meshpeer.ledger.receipts import Deal
from meshpeer.market.rate_limit import Rate, Rations
from meshpeer.peer.concurrency import Bell, race
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.runtime import Task, UnusableSource
from meshpeer.peer.messaging.link import Link, Links, Silence
from meshpeer.peer.provider.context import Premises
from meshpeer.peer.provider.files.workspace import Workspace
from meshpeer.peer.provider.steps.reconnect import Returns
from meshpeer.peer.provider.workloads.overlay import Tethers
from meshpeer.peer.transfer.folder_sync import Progress, receive_folder
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, PeerFault, Refused
from meshpeer.protocol.manifest import Manifest
from meshpeer.protocol.messages import (
    Challenge,
    Commitment,
    Done,
    Download,
    Folder,
    Join,
    Joined,
    Message,
    Openings,
    Pull,
    Pulling,
    Restore,
    Seed,
    Start,
    Tether,
    Unstarted,
    Unusable,
    Wait,
)

T = TypeVar("T")
Unpack = Callable[[Path, Manifest], Awaitable[None]]  # from a store into the job's folders

CHALLENGES_OF_BUYER, CHALLENGES_OF_STRANGERS = Rate(10, 600_000), Rate(20, 120_000)
PULLING_EVERY_S = 0.25


class Staging:
    def __init__(self, premises: Premises, links: Links) -> None:
        self.tethers: dict[str, Tethers] = {}  # until the lease is let go
        self._workspaces: dict[str, Workspace] = {}
        self._links = links
        self._joined = Bell()
        self.receiving = 0  # while files are on their way, the cache must not be pruned
        self._premises = premises
        # Until when a channel's leases may wait for its deposit.
        self._funding: dict[bytes | None, float] = {}
        self.returns: dict[str, Returns] = {}
        self._challenges = Rations(CHALLENGES_OF_BUYER, CHALLENGES_OF_STRANGERS)

    def workspace_of(self, deal: Deal) -> Workspace:
        if deal.lease not in self._workspaces:
            self._workspaces[deal.lease] = Workspace(self._premises.world, self._premises.folder(deal))
        return self._workspaces[deal.lease]

    @asynccontextmanager
    async def funding(self, deal: Deal) -> AsyncIterator[None]:
        """A slow chain is not the buyer's delay. It then needs time to see the deposit for itself."""
        self._funding = {c: until for c, until in self._funding.items() if until > trio.current_time()}
        self._funding[deal.channel] = trio.current_time() + limits.CHAIN_S
        try:
            yield
        finally:
            self._funding[deal.channel] = trio.current_time() + limits.FUNDING_S

    async def stage(
        self, link: Link, deal: Deal, gpus: list[Gpu], funded: Callable[[], Awaitable[None]]
    ) -> Task:
        """A buyer that is cut off while it sends files may come back, and go on with what is missing."""
        returns = self.returns[deal.lease] = Returns(link)
        try:
            while True:
                try:
                    return await self._stage(link, deal, gpus, funded, returns)
                except LinkLost as error:
                    if not await returns.let_in(error):
                        raise
                with suppress(LinkLost):
                    await link.send(Unstarted())
        finally:
            self.returns.pop(deal.lease).turn_away()

    async def let_back_in(self, link: Link, deal: Deal) -> bool:
        """False if staging is over. Otherwise it returns when the conversation has ended."""
        if (returns := self.returns.get(deal.lease)) is None:
            return False
        if not await returns.knock(link) and deal.lease in self.returns:
            link.close()  # a later knock took its place
        return not link.sound

    async def _stage(
        self, link: Link, deal: Deal, gpus: list[Gpu], funded: Callable[[], Awaitable[None]], returns: Returns
    ) -> Task:
        """Each step comes at most once, in order."""
        premises, workspace = self._premises, self.workspace_of(deal)
        latest = trio.current_time() + limits.CHAIN_S

        async def following() -> Message:
            while True:
                try:
                    return await link.receive(
                        Join,
                        Challenge,
                        Pull,
                        Download,
                        Folder,
                        Restore,
                        Wait,
                        Start,
                        within_s=limits.FUNDING_S,
                    )
                except Silence:
                    if trio.current_time() > min(self._funding.get(deal.channel, 0), latest):
                        raise

        request = await following()
        if isinstance(request, Join) and deal.award.role == "node" and deal.lease not in self.tethers:
            await self._join(link, deal, request)
            request = await following()
        while isinstance(request, Challenge):  # rationed; a slow answer gets a second try
            await self._prove(link, deal, gpus)
            request = await following()
        await funded()
        if premises.runtime_of(deal).name == "container":
            if not isinstance(request, Pull):
                raise PeerFault("a job with no image")
            pull = partial(premises.runtime.pull, request.image, request.login, lease=deal.lease)
            returns.image = returns.image or await _report_on(link, pull, "pull", limits.PULL_S)
            await link.send(Done())
            request = await following()
        if isinstance(request, Download):
            download = partial(self._download, deal, request)
            returns.downloaded = returns.downloaded or await _report_on(
                link, download, "download", limits.DOWNLOAD_S
            )
            await link.send(Done())
            request = await following()
        workspace.inputs = (returns.downloaded or Manifest()).entries
        if isinstance(request, Folder):
            uploaded = await self._receive(link, deal, request, "work", workspace.add_inputs, returns)
            workspace.inputs = (*uploaded.entries, *workspace.inputs)
            request = await following()
        if isinstance(request, Restore):
            workspace.layout = request.layout
            await self._receive(
                link, deal, await link.receive(Folder), "checkpoint", workspace.restore, returns
            )
            request = await following()
        tethers = self.tethers.get(deal.lease)
        while (
            isinstance(request, Wait)
            and tethers
            and tethers.whole
            and trio.current_time() < returns.muster_by
        ):
            await link.send(Done())
            request = await following()
        if not isinstance(request, Start):
            raise PeerFault(f"an unexpected {type(request).__name__} message")
        if deal.award.prepay and premises.till:
            premises.till.take_prepayment(deal, request.prepayment)
        workspace.layout = request.layout
        env = tethers.environment(len(gpus), premises.runtime.enclosure) if tethers else {}
        env |= {"PORT": str(deal.award.port)} if deal.award.port else {}
        env |= request.env | {"MESH_JOB": deal.award.job}
        enclosed, address = bool(tethers or deal.award.port), tethers.address if tethers else None
        return Task(
            deal.lease,
            request.command,
            env,
            gpus,
            workspace.folder,
            returns.image,
            enclosed,
            address=address,
            checkpoint=workspace.checkpoint_path,
        )

    async def _join(self, link: Link, deal: Deal, join: Join) -> None:
        tethers = self.tethers[deal.lease] = Tethers(
            self._premises.world, self._links, deal.lease, join.nodes
        )
        self._joined.ring()
        await link.send(Joined(unreached=await tethers.unreached()))

    async def tether(self, link: Link, request: Tether) -> None:
        """The other node may have heard from the buyer before we do."""
        with trio.move_on_after(limits.REACH_S if request.lease in self.returns else 0):
            await self._joined.until(lambda: request.lease in self.tethers)
        if request.lease not in self.tethers:
            raise Refused("you are not a node of that job")
        await self.tethers[request.lease].receive(link)

    def forget(self, deal: Deal) -> None:
        self._workspaces.pop(deal.lease, None)
        if tethers := self.tethers.pop(deal.lease, None):
            tethers.close()

    async def _prove(self, link: Link, deal: Deal, gpus: list[Gpu]) -> None:
        premises, offer = self._premises, deal.bid.offer
        if offer.benchmark is None:
            raise Refused("it has no benchmark to prove")
        if not self._challenges.take(deal.buyer, monotonic_ms(), known=premises.knows(deal.buyer)):
            raise Refused("it has answered too many challenges lately")

        async def seed() -> bytes:
            return (await link.receive(Seed, within_s=limits.SILENCE_S)).seed

        with trio.move_on_after(2 * limits.CHALLENGE_STEP_S):
            async with premises.workers_for(offer.gpu.family)(gpus, offer.benchmark.backend) as workers:
                team = Team(workers, plan_for(offer.gpu, offer.benchmark))
                await team.warm()
                await link.send(Done())
                await link.send(Commitment(roots=(tuple(await team.multiply(await seed())),)))
                await team.fill(await seed())
                await link.send(Done())
                await link.send(Commitment(roots=tuple(map(tuple, await team.sweep(await seed())))))
                openings = Openings(leaves=tuple(await team.open(await seed())))
            return await link.send(openings)  # only now, with the GPUs empty again
        raise Refused("its GPUs did not finish the challenge")

    @contextmanager
    def _filling(self, deal: Deal) -> Iterator[tuple[Path, int]]:
        """The buyer's store, and how much of it the lease has room for."""
        self.receiving += 1
        try:
            yield self._premises.store(deal), self._premises.runtime_of(deal).disk_bytes(deal.bid.offer.count)
        finally:
            self.receiving -= 1

    async def _download(self, deal: Deal, request: Download, progress: Progress) -> Manifest:
        premises = self._premises
        if not (premises.downloads and premises.runtime_of(deal).internet):
            raise Refused("it gives jobs no internet")
        with self._filling(deal) as (store, room):
            manifest = await premises.downloads.fetch(request, store, room, progress)
            await self.workspace_of(deal).add_inputs(store, manifest)
        return manifest

    async def _receive(
        self, link: Link, deal: Deal, offer: Folder, into: str, unpack: Unpack, returns: Returns
    ) -> Manifest:
        files, progress = self._premises.world.files, partial(returns.note_size, into)
        returns.note_offer(into, offer)
        with self._filling(deal) as (store, room):
            manifest = await receive_folder(
                link, files, offer, store, durable=False, room_bytes=room, progress=progress
            )
            await unpack(store, manifest)
        await link.send(Done())
        return manifest


async def _report_on(link: Link, work: Callable[[Progress], Awaitable[T]], what: str, within_s: int) -> T:
    results, news = list[T](), Pulling(done=0, total=0)

    def progress(done: int, total: int) -> None:
        nonlocal news
        news = Pulling(done=done, total=total)

    async def finish() -> None:
        results.append(await work(progress))

    async def report() -> None:
        for _ in range(int(within_s / PULLING_EVERY_S)):
            await trio.sleep(PULLING_EVERY_S)
            with trio.CancelScope(shield=True, relative_deadline=limits.REPLY_S):
                await link.send(news)  # which also finds out if the buyer has left
        raise MeshError(f"the {what} took over {within_s // 60} minutes")

    try:
        await race(finish, report)
    except UnusableSource as error:
        await link.send(Unusable(reason=str(error)))
        raise
    await link.send(Pulling(done=news.total, total=news.total))
    return results[0]
