"""From the award to the start: challenge, image and files. None of it is billed, so all of it is bounded."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.plan import plan_for
from meshpeer.gpu.proof.team import Team
from meshpeer.ledger.receipts import Deal
from meshpeer.market.rations import Rate, Rations
from meshpeer.peer.bell import race
from meshpeer.peer.link import Link, Silence
from meshpeer.peer.provider.premises import Premises
from meshpeer.peer.provider.returns import Returns
from meshpeer.peer.transfer.exchange import receive_folder
from meshpeer.peer.world import Task, UnusableImage, monotonic_ms
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, PeerFault, Refused
from meshpeer.protocol.messages import (
    BadImage,
    Challenge,
    Commitment,
    Done,
    Folder,
    Message,
    Openings,
    Pull,
    Pulling,
    Restore,
    Seed,
    Start,
    Unstarted,
)

CHALLENGES_OF_BUYER, CHALLENGES_OF_STRANGERS = Rate(10, 600_000), Rate(20, 120_000)
PULLING_EVERY_S = 0.25


class Staging:
    def __init__(self, premises: Premises) -> None:
        self.receiving = 0  # while files are on their way, the cache must not be pruned
        self._premises = premises
        self._funding: dict[
            bytes | None, float
        ] = {}  # until when a channel's leases may wait for its deposit
        self.returns: dict[str, Returns] = {}
        self._challenges = Rations(CHALLENGES_OF_BUYER, CHALLENGES_OF_STRANGERS)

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
        premises, folder = self._premises, self._premises.folder(deal)
        latest = trio.current_time() + limits.CHAIN_S

        async def following() -> Message:
            while True:
                try:
                    return await link.receive(
                        Challenge, Pull, Folder, Restore, Start, within_s=limits.FUNDING_S
                    )
                except Silence:
                    if trio.current_time() > min(self._funding.get(deal.channel, 0), latest):
                        raise

        request = await following()
        while isinstance(request, Challenge):  # rationed; a slow answer gets a second try
            await self._prove(link, deal, gpus)
            request = await following()
        await funded()
        if premises.runtime.name == "container":
            if not isinstance(request, Pull):
                raise PeerFault("a job with no image")
            returns.image = returns.image or await self._pull(link, request)
            await link.send(Done())
            request = await following()
        if isinstance(request, Folder):
            await self._receive(link, deal, request, "work", returns)
            request = await following()
        if isinstance(request, Restore):
            await self._receive(link, deal, await link.receive(Folder), "checkpoint", returns)
            request = await following()
        if not isinstance(request, Start):
            raise PeerFault(f"an unexpected {type(request).__name__} message")
        if deal.award.prepay and premises.till:
            premises.till.take_prepayment(deal, request.prepayment)
        return Task(
            deal.lease,
            request.command,
            {**request.env, "MESH_JOB": deal.award.job},
            gpus,
            folder,
            returns.image,
        )

    async def _prove(self, link: Link, deal: Deal, gpus: list[Gpu]) -> None:
        premises, offer = self._premises, deal.bid.offer
        if offer.benchmark is None:
            raise Refused("it has no benchmark to prove")
        if not self._challenges.take(deal.buyer, monotonic_ms(), known=premises.knows(deal.buyer)):
            raise Refused("it has answered too many challenges lately")

        async def seed() -> bytes:
            return (await link.receive(Seed, within_s=limits.SILENCE_S)).seed

        with trio.move_on_after(2 * limits.CHALLENGE_STEP_S):
            async with premises.workers(gpus, offer.benchmark.backend) as workers:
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

    async def _pull(self, link: Link, request: Pull) -> str:
        image, news = "", Pulling(done=0, total=0)

        def progress(done: int, total: int) -> None:
            nonlocal news
            news = Pulling(done=done, total=total)

        async def pull() -> None:
            nonlocal image
            image = await self._premises.runtime.pull(request.image, request.login, progress)

        async def report() -> None:
            for _ in range(int(limits.PULL_S / PULLING_EVERY_S)):
                await trio.sleep(PULLING_EVERY_S)
                with trio.CancelScope(shield=True, relative_deadline=limits.REPLY_S):
                    await link.send(news)  # which also finds out if the buyer has left
            raise MeshError(f"the pull took over {limits.PULL_S // 60} minutes")

        try:
            await race(pull, report)
        except UnusableImage as error:
            await link.send(BadImage(reason=str(error)))
            raise
        await link.send(Pulling(done=news.total, total=news.total))
        return image

    async def _receive(self, link: Link, deal: Deal, offer: Folder, into: str, returns: Returns) -> None:
        premises, files = self._premises, self._premises.world.files
        store = premises.world.folder / "inputs" / deal.buyer  # a shared one would tell what others have sent
        room = premises.runtime.disk_bytes(deal.bid.offer.count)
        returns.note_offer(into, offer)
        self.receiving += 1
        try:
            manifest = await receive_folder(
                link,
                files,
                offer,
                store,
                durable=False,
                room_bytes=room,
                progress=partial(returns.note_size, into),
            )
            await files.checkout(store, manifest, premises.folder(deal) / into)
        finally:
            self.receiving -= 1
        await link.send(Done())
