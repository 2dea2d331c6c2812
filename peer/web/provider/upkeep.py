"""The routes for a host's upkeep. They answer only on the provider's own socket."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request

from meshpeer.peer.admin.live_config import LiveConfig
from meshpeer.peer.admin.trial_job import run_in_provider
from meshpeer.peer.config.field_types import EvmAddress
from meshpeer.peer.provider.provider import Provider
from meshpeer.peer.provider.retirement import retire
from meshpeer.peer.provider.status import describe_tenants
from meshpeer.peer.web.http.auth import require_local
from meshpeer.protocol.errors import NotFound


async def _only_local(request: Request) -> None:
    require_local(request, "look after this host")


def upkeep_routes(api: FastAPI, provider: Provider, config: LiveConfig) -> None:
    routes = APIRouter(prefix="/v1", dependencies=[Depends(_only_local)], include_in_schema=False)

    @routes.get("/leases")
    async def leases() -> list[dict[str, Any]]:
        return await describe_tenants(provider)

    @routes.post("/evict")
    async def evict(lease: Annotated[str, Body(embed=True, min_length=1)]) -> dict[str, str]:
        named = [each for name, each in provider.leases.items() if name.startswith(lease.lower())]
        if len(named) != 1:
            raise NotFound(f"{lease!r:.40} does not name one lease. `meshpeer leases` lists them.")
        provider.evict(named[0])
        return {"id": named[0].terms.lease, "buyer": named[0].terms.buyer}

    @routes.post("/reload")
    async def reload() -> dict[str, list[str]]:
        return config.reload()

    @routes.get("/disk")
    async def disk() -> dict[str, Any]:
        folders = provider.system.folder, *provider.backends.default.runtime.data_folders
        free = {str(folder): provider.system.files.space(folder).free_bytes for folder in folders}
        return {"used_bytes": await provider.caches.sizes(), "free_bytes": free}

    @routes.post("/clean")
    async def clean() -> dict[str, Any]:
        before = await provider.caches.sizes()
        await provider.caches.tidy(everything=True)
        after = await disk()
        cleared = ("images", "environments", "files")
        return after | {"freed_bytes": sum(max(before[key] - after["used_bytes"][key], 0) for key in cleared)}

    @routes.get("/history")
    async def history(days: Annotated[int, Query(ge=1, le=3660)]) -> list[dict[str, Any]]:
        return await provider.history.report(days)

    @routes.post("/trial-job")
    async def trial_job() -> dict[str, str | None]:
        return {"result": await run_in_provider(provider, config.settings)}

    @routes.post("/retire")
    async def retire_host(gas_to: Annotated[EvmAddress | None, Body(embed=True)] = None) -> dict[str, Any]:
        return await retire(provider, gas_to)

    api.include_router(routes)
