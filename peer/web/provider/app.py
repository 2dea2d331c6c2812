"""A provider's API, for its operator."""

import os
from pathlib import Path
from typing import Annotated, Any

import trio
from fastapi import FastAPI, Query, Request
from fastapi.responses import Response

from meshpeer.peer.admin import network_status
from meshpeer.peer.admin.host_admin import Controls
from meshpeer.peer.config.settings import ProviderSettings
from meshpeer.peer.net.network import Libp2pNetwork
from meshpeer.peer.payments_report import Question
from meshpeer.peer.provider.payments.earnings import Earnings, report
from meshpeer.peer.provider.provider import Provider
from meshpeer.peer.provider.status import describe
from meshpeer.peer.web.host_api import host_routes
from meshpeer.peer.web.http.auth import Gate
from meshpeer.peer.web.http.failures import new_api
from meshpeer.peer.web.http.http_tracker import LOCAL
from meshpeer.peer.web.http.listeners import PROVIDER_PORT, LoopbackDoor
from meshpeer.peer.web.http.metrics import host_metrics, scrape
from meshpeer.peer.web.http.openapi import ask_for_a_token
from meshpeer.peer.web.views import Me
from meshpeer.protocol.admin import Oversee, Report


class Itself:
    def __init__(self, own: str, controls: Controls) -> None:
        self._own, self._controls = own, controls

    def ids(self) -> list[str]:
        return [self._own]

    async def oversee(self, host: str, request: Oversee) -> Report:
        return self._controls.oversee(request)


def provider_api(
    provider: Provider,
    controls: Controls,
    network: Libp2pNetwork,
    settings: ProviderSettings,
    home: Path,
    nursery: trio.Nursery,
) -> FastAPI:
    api, premises = new_api("meshpeer provider", []), provider.premises
    ask_for_a_token(api)
    host_routes(api, Itself(premises.world.identity.id, controls))
    LoopbackDoor(api, Gate(api), nursery, home / "provider.port", PROVIDER_PORT)

    @api.get("/v1/me")
    async def me() -> Me:
        return Me.of(premises.world, "provider", hosts=1)

    @api.get("/v1/status")
    async def status() -> dict[str, Any]:
        own, directory = premises.world.identity.id, provider.discovery.directory
        return {
            "running": True,
            "pid": os.getpid(),
            **describe(provider, network_status.advice(network, settings)),
            **network_status.describe_host(network, own, directory, settings.network),
        }

    @api.post("/v1/drain")
    async def drain(draining: bool = True, wait: bool = False, evict: bool = False) -> dict[str, Any]:
        provider.drain(draining, evict=evict)
        if wait:
            await provider.until_idle()
        return await status()

    @api.get("/v1/probe")
    async def probe() -> dict[str, Any]:
        return (await network_status.examine(network, provider.probes, running=True))._asdict()

    @api.get("/v1/earnings")
    async def earnings(question: Annotated[Question, Query()]) -> Earnings:
        return await report(premises.ledger, premises.till, question)

    @api.post("/v1/claim")
    async def claim() -> Earnings:
        return await report(premises.ledger, premises.till, Question(), claim=True)

    return api


def metrics_app(controls: Controls) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        if not LOCAL.fullmatch(request.headers.get("host", "").encode()):  # as by DNS rebinding
            return Response(status_code=403)
        return scrape(host_metrics(controls.report()))

    return app
