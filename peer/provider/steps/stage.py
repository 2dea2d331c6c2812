"""From the award to the start: challenge, image and files. None of it is billed, so all of it is bounded."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.plan import plan_for
from meshpeer.gpu.proof.prover_group import ProverGroup
from meshpeer.ledger.receipts import LeaseTerms
from meshpeer.market.rate_limit import Rate, RateLimiter
from meshpeer.peer.concurrency import Notifier, race
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.runtime import Downloads, Task, UnusableSource
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.messaging.link import Link, Links, Silence
from meshpeer.peer.provider.backends import Backends
from meshpeer.peer.provider.lease import ProviderLease
from meshpeer.peer.provider.paths import ProviderPaths
from meshpeer.peer.provider.payments.channels import ProviderChannels
from meshpeer.peer.provider.steps.reconnect import StagingReconnect
from meshpeer.peer.provider.workloads.overlay import OverlayNetwork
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
    OpenOverlay,
    Pull,
    Pulling,
    Restore,
    Seed,
    Start,
    Unstarted,
    Unusable,
    Wait,
)

T = TypeVar("T")
Unpack = Callable[[Path, Manifest], Awaitable[None]]  # from a store into the job's folders

CHALLENGES_OF_BUYER, CHALLENGES_OF_STRANGERS = Rate(10, 600_000), Rate(20, 120_000)
PULLING_EVERY_S = 0.25


class Staging:
    def __init__(
        self,
        system: System,
        paths: ProviderPaths,
        channels: ProviderChannels | None,
        backends: Backends,
        downloads: Downloads | None,
        links: Links,
        leases: Mapping[str, ProviderLease],
        knows_buyer: Callable[[str], bool],
    ) -> None:
        self._leases = leases
        self._links = links
        self._joined = Notifier()
        self.receiving = 0  # while files are on their way, the cache must not be pruned
        self._system = system
        self._paths = paths
        self._channels = channels
        self._backends = backends
        self._downloads = downloads
        self._knows_buyer = knows_buyer
        # Until when a channel's leases may wait for its deposit.
        self._funding: dict[bytes | None, float] = {}
        self._challenges = RateLimiter(CHALLENGES_OF_BUYER, CHALLENGES_OF_STRANGERS)

    @asynccontextmanager
    async def funding(self, terms: LeaseTerms) -> AsyncIterator[None]:
        """A slow chain is not the buyer's delay. It then needs time to see the deposit for itself."""
        self._funding = {c: until for c, until in self._funding.items() if until > trio.current_time()}
        self._funding[terms.channel] = trio.current_time() + limits.CHAIN_S
        try:
            yield
        finally:
            self._funding[terms.channel] = trio.current_time() + limits.FUNDING_S

    async def stage(
        self, link: Link, lease: ProviderLease, gpus: list[Gpu], funded: Callable[[], Awaitable[None]]
    ) -> Task:
        """A buyer that is cut off while it sends files may come back, and go on with what is missing."""
        reconnect = lease.reconnect = StagingReconnect(link)
        try:
            while True:
                try:
                    return await self._stage(link, lease, gpus, funded, reconnect)
                except LinkLost as error:
                    if not await reconnect.await_return(error):
                        raise
                with suppress(LinkLost):
                    await link.send(Unstarted())
        finally:
            lease.reconnect = None
            reconnect.turn_away()

    async def accept_return(self, link: Link, lease: ProviderLease) -> bool:
        """False if staging is over. Otherwise it returns when the conversation has ended."""
        if lease.reconnect is None:
            return False
        if not await lease.reconnect.ask_to_resume(link) and lease.reconnect:
            link.close()  # a later request took its place
        return not link.is_open

    async def _stage(
        self,
        link: Link,
        lease: ProviderLease,
        gpus: list[Gpu],
        funded: Callable[[], Awaitable[None]],
        reconnect: StagingReconnect,
    ) -> Task:
        """Each step comes at most once, in order."""
        terms, workspace = lease.terms, lease.workspace
        runtime = self._backends.runtime_of(terms)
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
                    if trio.current_time() > min(self._funding.get(terms.channel, 0), latest):
                        raise

        request = await following()
        if isinstance(request, Join) and terms.award.traits.has_peer_nodes and not lease.overlay:
            await self._join(link, lease, request)
            request = await following()
        while isinstance(request, Challenge):  # rate-limited; a slow answer gets a second try
            await self._prove(link, terms, gpus)
            request = await following()
        await funded()
        if runtime.kind.needs_image:
            if not isinstance(request, Pull):
                raise PeerFault("a job with no image")
            pull = partial(runtime.pull, request.image, request.login, lease=terms.lease)
            reconnect.image = reconnect.image or await _report_on(link, pull, "pull", limits.PULL_S)
            await link.send(Done())
            request = await following()
        if isinstance(request, Download):
            download = partial(self._download, lease, request)
            reconnect.downloaded = reconnect.downloaded or await _report_on(
                link, download, "download", limits.DOWNLOAD_S
            )
            await link.send(Done())
            request = await following()
        workspace.inputs = (reconnect.downloaded or Manifest()).entries
        if isinstance(request, Folder):
            uploaded = await self._receive(link, terms, request, "work", workspace.add_inputs, reconnect)
            workspace.inputs = (*uploaded.entries, *workspace.inputs)
            request = await following()
        if isinstance(request, Restore):
            workspace.layout = request.layout
            await self._receive(
                link, terms, await link.receive(Folder), "checkpoint", workspace.restore, reconnect
            )
            request = await following()
        overlay = lease.overlay
        while (
            isinstance(request, Wait)
            and overlay
            and overlay.whole
            and trio.current_time() < reconnect.start_by
        ):
            await link.send(Done())
            request = await following()
        if not isinstance(request, Start):
            raise PeerFault(f"an unexpected {type(request).__name__} message")
        if self._channels:
            self._channels.take_prepayment(terms, request.prepayment)
        workspace.layout = request.layout
        env = overlay.environment(len(gpus), runtime.network_isolation) if overlay else {}
        env |= {"PORT": str(terms.award.port)} if terms.award.port else {}
        env |= request.env | {"MESH_JOB": terms.award.job}
        needs_own_network, address = bool(overlay or terms.award.port), overlay.address if overlay else None
        return Task(
            terms.lease,
            request.command,
            env,
            gpus,
            workspace.folder,
            reconnect.image,
            needs_own_network,
            address=address,
            checkpoint=workspace.checkpoint_path,
        )

    async def _join(self, link: Link, lease: ProviderLease, join: Join) -> None:
        lease.overlay = OverlayNetwork(self._system, self._links, lease.terms.lease, join.nodes)
        self._joined.notify_all()
        await link.send(Joined(unreached=await lease.overlay.unreached()))

    async def open_overlay(self, link: Link, request: OpenOverlay) -> None:
        """Take another node's packets. That node may have heard from the buyer before we do."""
        lease = self._leases.get(request.lease)
        if lease and lease.reconnect:
            with trio.move_on_after(limits.REACH_S):
                await self._joined.until(lambda: lease.overlay)
        if not (lease and lease.overlay):
            raise Refused("you are not a node of that job")
        await lease.overlay.receive(link)

    async def _prove(self, link: Link, terms: LeaseTerms, gpus: list[Gpu]) -> None:
        offer = terms.bid.offer
        if offer.benchmark is None:
            raise Refused("it has no benchmark to prove")
        if not self._challenges.take(terms.buyer, monotonic_ms(), known=self._knows_buyer(terms.buyer)):
            raise Refused("it has answered too many challenges lately")

        async def seed() -> bytes:
            return (await link.receive(Seed, within_s=limits.SILENCE_S)).seed

        with trio.move_on_after(2 * limits.CHALLENGE_STEP_S):
            async with self._backends.for_family(offer.gpu.family).provers(
                gpus, offer.benchmark.backend
            ) as workers:
                team = ProverGroup(workers, plan_for(offer.gpu, offer.benchmark))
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
    def _filling(self, terms: LeaseTerms) -> Iterator[tuple[Path, int]]:
        """The buyer's store, and how much of it the lease has room for."""
        self.receiving += 1
        try:
            yield (
                self._paths.cache(terms),
                self._backends.disk_bytes(terms),
            )
        finally:
            self.receiving -= 1

    async def _download(self, lease: ProviderLease, request: Download, progress: Progress) -> Manifest:
        terms = lease.terms
        if not (self._downloads and self._backends.runtime_of(terms).internet):
            raise Refused("it gives jobs no internet")
        with self._filling(terms) as (store, room):
            manifest = await self._downloads.fetch(request, store, room, progress)
            await lease.workspace.add_inputs(store, manifest)
        return manifest

    async def _receive(
        self,
        link: Link,
        terms: LeaseTerms,
        offer: Folder,
        into: str,
        unpack: Unpack,
        reconnect: StagingReconnect,
    ) -> Manifest:
        files, progress = self._system.files, partial(reconnect.note_size, into)
        reconnect.note_offer(into, offer)
        with self._filling(terms) as (store, room):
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
