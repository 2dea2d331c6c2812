"""The routes by which an operator sees and steers its hosts. A provider serves them for itself alone."""

from functools import partial
from typing import Annotated, Literal

import trio
from fastapi import Body, FastAPI, Request
from fastapi.responses import Response
from pydantic import BaseModel, StrictBool

from meshpeer.peer.admin.fleet import Hosts
from meshpeer.peer.buyer.job.field_types import Units
from meshpeer.peer.concurrency import together
from meshpeer.peer.web.http import metrics
from meshpeer.peer.web.http.openapi import EVENTS, TEXT
from meshpeer.peer.web.http.sse import EventStream, event
from meshpeer.protocol.admin import AdminRequest, Report
from meshpeer.protocol.errors import NotFound, PeerError
from meshpeer.protocol.text import short_id

REPORT_EVERY_S = 2  # as often as a host looks at its GPUs
ASKED_AT_ONCE = 64


class HostView(BaseModel):
    id: str
    report: Report | None
    problem: str | None = None  # why there is no report


class Targets(BaseModel):
    targets: list[str]
    labels: dict[str, str]


def host_routes(api: FastAPI, hosts: Hosts) -> None:
    limiter = trio.CapacityLimiter(ASKED_AT_ONCE)

    async def look(host: str) -> HostView:
        try:
            async with limiter:
                return HostView(id=host, report=await hosts.administer(host, AdminRequest()))
        except (PeerError, NotFound) as error:
            return HostView(id=host, report=None, problem=str(error))

    def named(text: str) -> str:
        """By its id, or by the end of it, as tables show it."""
        if len(found := [host for host in hosts.ids() if host.endswith(text)]) != 1:
            raise NotFound(f"{text!r:.60} does not name one of your hosts. `meshctl hosts` lists them.")
        return found[0]

    @api.get("/v1/hosts", tags=["hosts"])
    async def all_hosts() -> list[HostView]:
        """The hosts that list this node's operator key, each asked now."""
        views: list[HostView] = []

        async def add(host: str) -> None:
            views.append(await look(host))

        await together([partial(add, host) for host in hosts.ids()])
        return sorted(views, key=lambda view: view.id)

    @api.get("/v1/hosts/events", tags=["hosts"], **EVENTS)
    async def host_events() -> Response:
        """Server-sent events: `hosts`, with their ids, and a `host` for each, every 2 s."""

        async def watch(send: trio.MemorySendChannel[bytes]) -> None:
            asking: set[str] = set()

            async def ask(host: str) -> None:
                await send.send(event("host", (await look(host)).model_dump_json()))
                asking.remove(host)

            async with trio.open_nursery() as nursery:  # so that one which is down holds up no other
                while True:
                    await send.send(event("hosts", ids := hosts.ids()))
                    for host in set(ids) - asking:
                        asking.add(host)
                        nursery.start_soon(ask, host)
                    await trio.sleep(REPORT_EVERY_S)

        return EventStream(watch)

    @api.patch("/v1/hosts/{host}", tags=["hosts"])
    async def change_host(
        host: str,
        draining: Annotated[StrictBool | None, Body()] = None,
        price: Annotated[Units | Literal["configured"] | None, Body()] = None,
    ) -> Report:
        """Both last through a restart. A price replaces the config's, for all of the host's GPUs."""
        return await hosts.administer(named(host), AdminRequest(draining=draining, price=price))

    @api.get("/v1/hosts/{host}/metrics", tags=["metrics"], **TEXT)
    async def metrics_of_host(host: str) -> Response:
        """Fetched over the mesh, so the host needs no open port."""
        return metrics.scrape(metrics.host_metrics(await hosts.administer(named(host), AdminRequest())))

    @api.get("/v1/discovery", tags=["metrics"])
    async def discovery(request: Request) -> list[Targets]:
        """For Prometheus's `http_sd_configs`."""
        here = [request.headers.get("host", "")]
        return [
            Targets(
                targets=here,
                labels={"__metrics_path__": f"/v1/hosts/{host}/metrics", "instance": short_id(host)},
            )
            for host in hosts.ids()
        ]
