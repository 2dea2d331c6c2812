"""The agent's REST API, which the SDK calls."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any

import trio
from fastapi import Body, FastAPI, Query
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import Field
from starlette.background import BackgroundTask

from meshpeer.gpu.spec import parse_spec
from meshpeer.market.matching import Demand, offer_miss
from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.buyer.auction import Auction
from meshpeer.peer.buyer.jobs import Job
from meshpeer.peer.buyer.spec import Folder, JobSpec, Units
from meshpeer.peer.web.money_api import Unlock, money_routes
from meshpeer.peer.web.server import new_api
from meshpeer.peer.web.views import (
    AgentView,
    FetchView,
    JobView,
    ListingView,
    OfferView,
    ReputationView,
)
from meshpeer.protocol.log_frames import EVENT, frame


class Submission(JobSpec):
    # A client that names its job can cancel it before any answer has come.
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")] | None = Field(default=None, exclude=True)


def agent_api(
    agent: Agent, stop: Callable[[], None], unlock: Unlock, traffic: Callable[[], dict[str, Any]]
) -> FastAPI:
    api = new_api("meshpeer agent", list(Submission.model_fields))
    _job_routes(api, agent)
    _market_routes(api, agent)
    money_routes(api, agent, unlock)

    @api.get("/v1/agent")
    async def status() -> AgentView:
        return AgentView(
            id=agent.world.identity.id,
            pid=os.getpid(),
            network=agent.world.mesh.name,
            providers=len(agent.discovery.directory.selling()),
            live_jobs=len(agent.live),
            problem=agent.discovery.problem,
            **traffic(),
        )

    @api.post("/v1/agent/stop", response_model=AgentView)
    async def stop_agent() -> Response:
        async def afterwards() -> None:
            stop()

        return JSONResponse((await status()).model_dump(), background=BackgroundTask(afterwards))

    return api


def _job_routes(api: FastAPI, agent: Agent) -> None:
    def view(job: Job) -> JobView:
        live = agent.live.get(job.id)
        return JobView.of(job, agent.ledger.leases_of(job.id), live.path if live else None)

    def log_response(job: Job, follow: bool) -> Response:
        async def frames() -> AsyncIterator[bytes]:
            async with aclosing(agent.read_log(job.id, follow=follow)) as log:
                async for data in log:
                    yield data
            if follow:
                ended = view(await agent.wait(job.id)).model_dump_json()
                yield frame(EVENT, f'{{"event":"ended","message":null,"job":{ended}}}'.encode())

        return StreamingResponse(frames(), media_type="application/octet-stream", headers={"job": job.id})

    @api.post("/v1/jobs", status_code=201, response_model=JobView)
    async def submit(spec: Submission, follow: bool = False) -> Any:
        """With `follow`, the answer is the job's log, as from `/log?follow=true`."""
        live = agent.submit(spec, spec.id)
        if follow:
            return log_response(live.job, follow=True)
        await live.prepared.wait()
        await agent.world.db.flush()
        return view(live.job)

    @api.get("/v1/jobs")
    async def jobs(limit: Annotated[int, Query(ge=0, le=10**9)] = 100) -> list[JobView]:
        return [view(job) for job in agent.store.recent(limit)]

    @api.get("/v1/jobs/{job}")
    async def status(job: str, wait_s: Annotated[float, Query(ge=0)] = 0) -> JobView:
        """Waits up to `wait_s` for the job to end."""
        found = agent.find(job)
        with trio.move_on_after(wait_s):
            found = await agent.wait(found.id)
        return view(found)

    @api.get("/v1/jobs/{job}/log")
    async def log(job: str, follow: bool = False) -> Response:
        """Frames of a kind byte (1 stdout, 2 stderr, 3 a JSON event), a 32-bit length and the data."""
        return log_response(agent.find(job), follow)

    @api.post("/v1/jobs/{job}/cancel")
    async def cancel(job: str) -> JobView:
        return view(await agent.cancel(agent.find(job).id))

    @api.post("/v1/jobs/{job}/extend")
    async def extend(
        job: str,
        budget: Annotated[Units | None, Body()] = None,
        new_host_limit: Annotated[Units | None, Body()] = None,
    ) -> JobView:
        """Each is the new total."""
        await agent.extend(found := agent.find(job), budget, new_host_limit)
        return view(found)

    @api.post("/v1/jobs/{job}/fetch")
    async def fetch(
        job: str, out: Annotated[Folder, Body()], checkpoint: Annotated[bool, Body()] = False
    ) -> FetchView:
        manifest = await agent.fetch(agent.find(job), Path(out), checkpoint=checkpoint)
        return FetchView(out=out, files=sum(e.kind == "file" for e in manifest.entries), bytes=manifest.size)

    @api.get("/v1/jobs/{job}/receipts")
    async def receipts(job: str) -> Response:
        return JSONResponse(agent.bundle(agent.find(job)))


def _market_routes(api: FastAPI, agent: Agent) -> None:
    def reputation(peer: str) -> ReputationView:
        seen, standing = agent.floor.experiences.of(peer, None), agent.floor.experiences.standing(peer)
        return ReputationView(
            finished=standing.finished,
            failed=standing.failed,
            billed_ms=standing.billed_ms,
            reliability=round(seen.reliability, 4),
        )

    @api.get("/v1/offers")
    async def offers(gpu: str = "any") -> list[ListingView]:
        """What hosts advertise, cheapest first."""
        demand, directory = Demand(parse_spec(gpu)), agent.discovery.directory
        await agent.discovery.warm()
        views = [
            ListingView.of(
                listing.signed.signer,
                offer,
                reputation=reputation(listing.signed.signer),
                runtime=",".join(listing.record.runtimes),
                internet=listing.record.internet,
                driver=listing.record.machine.driver,
                cuda=listing.record.machine.cuda,
            )
            for listing in directory.selling()
            for offer in listing.record.offers
            if listing.signed.signer not in directory.unreachable
            and offer_miss(demand, offer, listing.record.terms) is None
        ]
        return sorted(views, key=lambda view: (view.price, view.provider))

    @api.get("/v1/bids")
    async def bids(gpu: str = "any") -> list[OfferView]:
        """Live bids, the would-be winner first. Nothing is reserved."""
        demand = Demand(parse_spec(gpu))
        await agent.discovery.warm()
        return [
            OfferView.of(e.signed.signer, e.bid.offer) for e in await Auction(agent.floor, demand).all_bids()
        ]
