"""The agent's REST API, which the SDK calls."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.background import BackgroundTask

from meshpeer.gpu.spec import parse_spec
from meshpeer.market.matching import Demand, offer_miss
from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.buyer.auction import Auction
from meshpeer.peer.buyer.proofs import key_of
from meshpeer.peer.fleet import Fleet
from meshpeer.peer.web.courier_api import courier_routes
from meshpeer.peer.web.doors import AGENT_PORT, Door, LoopbackDoor
from meshpeer.peer.web.gate import Gate, caller_of, require_local
from meshpeer.peer.web.host_api import host_routes
from meshpeer.peer.web.insight_api import InsightRoutes
from meshpeer.peer.web.job_api import JobRoutes, SweepSubmission
from meshpeer.peer.web.metrics import agent_metrics, scrape
from meshpeer.peer.web.money_api import Unlock, money_routes
from meshpeer.peer.web.openapi import TEXT, ask_for_a_token
from meshpeer.peer.web.server import new_api
from meshpeer.peer.web.session_api import session_routes
from meshpeer.peer.web.sharing import Sharing
from meshpeer.peer.web.team_api import TeamRoutes, authorize
from meshpeer.peer.web.views import (
    AgentView,
    ListingView,
    Me,
    OfferView,
    ReputationView,
)
from meshpeer.protocol.errors import MeshError


async def open_api(
    agent: Agent, home: Path, stop: Callable[[], None], unlock: Unlock, traffic: Callable[[], dict[str, Any]]
) -> FastAPI:
    """Also opens the ports that were open when the agent last stopped."""
    api, nursery, fleet = (
        new_api("meshpeer agent", list(SweepSubmission.model_fields)),
        agent.floor.nursery,
        Fleet(agent.floor),
    )
    ask_for_a_token(api)
    JobRoutes(agent, courier_routes(api, agent)).add_to(api)
    InsightRoutes(agent).add_to(api)
    session_routes(api, agent)
    _market_routes(api, agent)
    money_routes(api, agent, unlock)
    host_routes(api, fleet)
    gate = Gate(api, lambda digest: team.identify(digest), partial(authorize, agent))
    sharing = Sharing(api, Door(gate, nursery), home)
    loopback = LoopbackDoor(api, gate, nursery, home / "agent.port", AGENT_PORT)
    team: TeamRoutes = TeamRoutes(agent, sharing, loopback)
    team.add_to(api)

    @api.get("/v1/me", tags=["node"])
    async def me(request: Request) -> Me:
        mesh, name = agent.world.mesh, caller_of(request).name
        about = Me(
            role="member" if name else "buyer",
            network=mesh.name,
            id=agent.world.identity.id,
            paid=bool(mesh.token),
        )
        more = (
            {"credit": team.view(agent.team.find(name))}
            if name
            else {"operator_key": fleet.key, "hosts": len(fleet.ids())}
        )
        return about.model_copy(update=more)

    @api.get("/metrics", tags=["metrics"], **TEXT)
    async def own_metrics() -> Response:
        return scrape(agent_metrics(agent, sum(traffic()["connections"].values())))

    @api.get("/v1/agent", tags=["node"])
    async def status() -> AgentView:
        return AgentView(
            id=agent.world.identity.id,
            pid=os.getpid(),
            network=agent.world.mesh.name,
            providers=len(agent.discovery.directory.selling()),
            live_jobs=sum(not live.parent for live in agent.live.values()),
            problem=agent.discovery.problem,
            **traffic(),
        )

    @api.post("/v1/agent/stop", tags=["node"], response_model=AgentView)
    async def stop_agent(request: Request) -> Response:
        require_local(request, "stop the agent")

        async def afterwards() -> None:
            stop()

        return JSONResponse((await status()).model_dump(), background=BackgroundTask(afterwards))

    await sharing.resume()
    if any(member.digest for member in agent.team.members.values()):
        with suppress(MeshError):
            await loopback.url()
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

    @api.get("/v1/offers", tags=["market"])
    async def offers(gpu: str = "any") -> list[ListingView]:
        """What hosts advertise, cheapest first."""
        demand, directory = Demand(parse_spec(gpu)), agent.discovery.directory
        await agent.discovery.warm()
        upheld = agent.floor.proofs.upheld()
        proven = {peer for peer, _ in upheld}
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
                verified_ops_per_s=upheld.get(key_of(listing.signed.signer, offer.gpu))
                if listing.signed.signer in proven
                else None,
            )
            for listing in directory.selling()
            for offer in listing.record.offers
            if listing.signed.signer not in directory.unreachable
            and offer_miss(demand, offer, listing.record.terms) is None
        ]
        return sorted(views, key=lambda view: (view.price, view.provider))

    @api.get("/v1/bids", tags=["market"])
    async def bids(gpu: str = "any") -> list[OfferView]:
        """Live bids, the would-be winner first. Nothing is reserved."""
        demand = Demand(parse_spec(gpu))
        await agent.discovery.warm()
        return [
            OfferView.of(e.signed.signer, e.bid.offer)
            for e in await Auction(agent.floor, demand, browsing=True).all_bids()
        ]
