"""The route that shows other markets' prices."""

from pathlib import Path

import trio
from fastapi import FastAPI
from pydantic import BaseModel

from meshpeer.gpu.spec import parse_spec
from meshpeer.market.matching import gpu_miss
from meshpeer.market.outside import OutsidePrice, is_like
from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.cloud.price_feeds import OutsidePrices
from meshpeer.peer.config.settings import BuyerSettings, OutsideSettings
from meshpeer.peer.config.settings_file import load
from meshpeer.protocol.records import Need

WAIT_S = 15


class SourceView(BaseModel):
    name: str
    fetched_ms: int | None
    stale: bool
    problem: str | None


class OutsidePriceView(BaseModel):
    market: str
    gpu_model: str
    gpu_count: int  # that must be rented together
    vram_bytes: int | None
    price: int  # for a GPU-hour
    mesh_price: int | None  # the lowest that is advertised for such a GPU
    fetched_ms: int | None
    stale: bool


class OutsideView(BaseModel):
    sources: list[SourceView]
    prices: list[OutsidePriceView]


def _fits(need: Need, price: OutsidePrice) -> bool:
    return gpu_miss(need, price.gpu) is None and price.count >= need.count


def outside_routes(api: FastAPI, agent: Agent, home: Path) -> None:
    known = OutsidePrices(OutsideSettings(), home, agent.system.clock.now_ms)
    config = home / "meshctl.toml"

    async def refresh(done: trio.Event) -> None:
        await known.refresh()
        done.set()

    @api.get("/v1/outside", tags=["market"])
    async def outside(gpu: str = "any") -> OutsideView:
        """List each market's lowest price for each model, cheapest first. meshctl.toml names the sources."""
        need = parse_spec(gpu)
        lowest: dict[object, OutsidePriceView] = {}
        known.settings = load(BuyerSettings, config).outside if config.exists() else OutsideSettings()
        if not known.settings.sources:
            return OutsideView(sources=[], prices=[])
        done = trio.Event()
        agent.nursery.start_soon(refresh, done)
        with trio.move_on_after(WAIT_S):
            await done.wait()
        offers = (offer for listing in agent.discovery.directory.selling() for offer in listing.record.offers)
        # The cheapest offer of each GPU comes last, so its price is the one that stays.
        mesh_prices = {offer.gpu: offer.price for offer in sorted(offers, key=lambda offer: -offer.price)}
        listed = [(each, feed) for feed in known.feeds.values() for each in feed.prices if _fits(need, each)]
        for each, feed in sorted(listed, key=lambda pair: (pair[0].price, pair[0].count)):
            view = OutsidePriceView(
                market=each.market,
                gpu_model=each.gpu.model,
                gpu_count=each.count,
                vram_bytes=each.gpu.vram_bytes or None,
                price=each.price,
                mesh_price=min(
                    (price for gpu, price in mesh_prices.items() if is_like(each.gpu, gpu)), default=None
                ),
                fetched_ms=feed.fetched_ms,
                stale=known.is_stale(feed),
            )
            lowest.setdefault((each.market, each.gpu), view)
        sources = [
            SourceView(
                name=name,
                fetched_ms=feed.fetched_ms,
                stale=known.is_stale(feed),
                problem=feed.problem if feed.tried_ms else "it has not answered yet",
            )
            for name, feed in known.feeds.items()
        ]
        return OutsideView(sources=sources, prices=list(lowest.values()))
