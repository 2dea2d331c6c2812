"""A provider's control API, for its operator, and its Prometheus metrics."""

import os
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import FastAPI, Query
from prometheus_client import CollectorRegistry, make_asgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from meshpeer.peer import network_status
from meshpeer.peer.net.network import Libp2pNetwork
from meshpeer.peer.provider.earnings import Earnings, report
from meshpeer.peer.provider.provider import Provider
from meshpeer.peer.provider.status import describe
from meshpeer.peer.settings import ProviderSettings
from meshpeer.peer.statement import Question
from meshpeer.peer.web.server import new_api


def provider_api(provider: Provider, network: Libp2pNetwork, settings: ProviderSettings) -> FastAPI:
    api, premises = new_api("meshpeer provider", []), provider.premises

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


class ProviderMetrics(Collector):
    def __init__(self, provider: Provider) -> None:
        self._provider = provider

    def collect(self) -> Iterator[Metric]:
        stock, accounts = self._provider.premises.stock, self._provider.premises.ledger.accounts.values()
        yield GaugeMetricFamily("meshpeer_gpus", "GPUs on sale", len(stock.devices))
        yield GaugeMetricFamily("meshpeer_gpus_leased", "GPUs under a lease", len(stock.holders))
        unclaimed, claimed = sum(a.unclaimed for a in accounts), sum(a.claimed for a in accounts)
        yield GaugeMetricFamily("meshpeer_unclaimed_units", "Token units held as vouchers", unclaimed)
        yield CounterMetricFamily("meshpeer_claimed_units", "Token units claimed on the chain", claimed)
        if (till := self._provider.premises.till) and (gas := till.lookout.gas):
            yield GaugeMetricFamily("meshpeer_gas_wei", "The hot key's balance", gas.balance_wei)
            yield GaugeMetricFamily(
                "meshpeer_chain_warnings", "Low gas and outages", len(till.lookout.warnings)
            )
        answers = CounterMetricFamily("meshpeer_answers", "Answers to buyers", labels=["answer"])
        for answer, count in self._provider.bidding.answers.items():
            answers.add_metric([answer], count)
        yield answers


def metrics_app(provider: Provider) -> FastAPI:
    registry = CollectorRegistry()
    registry.register(ProviderMetrics(provider))
    app = FastAPI(openapi_url=None)
    app.mount("/", make_asgi_app(registry))
    return app
