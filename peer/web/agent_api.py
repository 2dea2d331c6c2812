"""The agent's REST API, which the SDK calls."""

import os
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.background import BackgroundTask

from meshpeer.gpu.spec import parse_spec
from meshpeer.market.matching import Demand, offer_miss
from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.buyer.auction import Auction
from meshpeer.peer.web.courier_api import courier_routes
from meshpeer.peer.web.job_api import JobRoutes, SweepSubmission
from meshpeer.peer.web.money_api import Unlock, money_routes
from meshpeer.peer.web.server import new_api, require_local
from meshpeer.peer.web.session_api import session_routes
from meshpeer.peer.web.views import (
    AgentView,
    ListingView,
    OfferView,
    ReputationView,
)


def agent_api(
    agent: Agent, stop: Callable[[], None], unlock: Unlock, traffic: Callable[[], dict[str, Any]]
) -> FastAPI:
    api = new_api("meshpeer agent", list(SweepSubmission.model_fields))
    JobRoutes(agent, courier_routes(api, agent)).add_to(api)
    session_routes(api, agent)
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
    async def stop_agent(request: Request) -> Response:
        require_local(request, "stop the agent")

        async def afterwards() -> None:
            stop()

        return JSONResponse((await status()).model_dump(), background=BackgroundTask(afterwards))

    return api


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
                region=listing.record.machine.region,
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
