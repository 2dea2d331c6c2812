"""Prometheus metrics. No label holds a job, a lease or a buyer, so the number of series is bounded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean, median
from typing import TYPE_CHECKING, get_args

from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from meshpeer.gpu.catalogue import FAMILIES
from meshpeer.peer.admin.machine_load import Load, read_load
from meshpeer.protocol.admin import Answer, Report
from meshpeer.protocol.records import Offer

if TYPE_CHECKING:
    from meshpeer.peer.buyer.agent import Agent

_PRICES: dict[str, Callable[[list[int]], float]] = {"lowest": min, "median": median}
_READINGS = {
    "busy_percent": ("utilization_ratio", "The share of time that it was busy", 0.01),
    "memory_bytes": ("memory_used_bytes", "VRAM in use", 1),
    "temperature_c": ("temperature_celsius", "Its temperature", 1),
    "power_mw": ("power_watts", "Its power draw", 0.001),
    "fan_percent": ("fan_ratio", "Its fan's share of full speed", 0.01),
    "core_mhz": ("core_clock_hertz", "Its cores' clock", 1e6),
    "memory_mhz": ("memory_clock_hertz", "Its memory's clock", 1e6),
    "throttled": ("throttled", "1 while heat or power holds it back", 1),
    "ecc_errors": ("ecc_errors", "Uncorrected memory errors", 1),
}


class Scrape:
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def scrape(metrics: Iterable[Metric]) -> Response:
    return Response(generate_latest(Scrape(metrics)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"meshpeer_{name}", about, value)


def _counter(name: str, about: str, value: float) -> Metric:
    return CounterMetricFamily(f"meshpeer_{name}", about, value)


def _labelled_gauge(
    name: str, about: str, labels: list[str], rows: Iterable[tuple[list[str], float | None]]
) -> Metric:
    """Build a gauge with one series for each row. An unknown value is left out, and never shown as 0."""
    family = GaugeMetricFamily(f"meshpeer_{name}", about, labels=labels)
    for values, value in rows:
        if value is not None:
            family.add_metric(values, value)
    return family


def _machine(load: Load | Report) -> Iterator[Metric]:
    yield _gauge("machine_cores", "The machine's CPUs", load.cpus)
    yield _counter("machine_cpu_busy_seconds", "Time that they have been busy", load.cpu_busy_ms / 1000)
    yield _gauge("machine_memory_bytes", "The machine's RAM", load.ram_bytes)
    yield _gauge("machine_memory_used_bytes", "Of that, in use", load.ram_used_bytes)


def _gpus(report: Report) -> Iterator[Metric]:
    names = ["gpu", "model", "simulated"]
    gpus = [([str(n), gpu.gpu_model, str(gpu.simulated).lower()], gpu) for n, gpu in enumerate(report.gpus)]
    for field, (name, about, scale) in _READINGS.items():
        readings = ((labels, getattr(gpu.telemetry, field)) for labels, gpu in gpus)
        scaled = ((labels, value * scale if value else value) for labels, value in readings)
        yield _labelled_gauge(f"gpu_{name}", about, names, scaled)
    yield _labelled_gauge(
        "gpu_memory_bytes", "Its VRAM", names, ((labels, gpu.vram_bytes) for labels, gpu in gpus)
    )
    yield _labelled_gauge(
        "gpu_failed", "1 if it is withdrawn", names, ((labels, bool(gpu.fault)) for labels, gpu in gpus)
    )
    yield _labelled_gauge(
        "gpu_price_units", "For an hour", names, ((labels, gpu.price) for labels, gpu in gpus)
    )


def host_metrics(report: Report) -> Iterator[Metric]:
    yield from _gpus(report)
    yield from _machine(report)
    yield _labelled_gauge(
        "host_info",
        "Always 1",
        ["name", "region", "runtime"],
        [([report.name, report.region or "", report.runtime], 1)],
    )
    yield _gauge("disk_free_bytes", "Where jobs' files go", report.disk_free_bytes)
    yield _gauge("gpus", "GPUs on sale", len(report.gpus))
    yield _gauge("gpus_leased", "GPUs under a lease", sum(bool(gpu.lease) for gpu in report.gpus))
    yield _gauge("draining", "1 while it takes no jobs", report.draining)
    states = [lease.state for lease in report.leases]
    yield _labelled_gauge(
        "leases",
        "By state",
        ["state"],
        (([s], states.count(s)) for s in ("staging", "running", "frozen", "stopped")),
    )
    yield _gauge("unclaimed_units", "Token units held as vouchers", report.unclaimed)
    yield _counter("claimed_units", "Token units claimed on the chain", report.claimed)
    yield _counter("earned_units", "Those two together", report.claimed + report.unclaimed)
    if report.gas_gwei is not None:
        yield _gauge("gas_wei", "The hot key's balance", report.gas_gwei * 10**9)
    yield _gauge("chain_warnings", "Low gas and outages", report.chain_warnings)
    yield _gauge("providers_known", "Hosts with a current record", report.providers_known)
    yield _gauge("connections", "To peers", report.connections)
    answers = CounterMetricFamily("meshpeer_answers", "Answers to buyers", labels=["answer"])
    for answer in get_args(Answer):
        answers.add_metric([answer], report.answers.get(answer, 0))
    yield answers


def agent_metrics(agent: "Agent", connections: int) -> Iterator[Metric]:
    selling = agent.discovery.directory.selling()
    yield from _machine(read_load())
    yield _labelled_gauge(
        "jobs", "By state", ["state"], (([state], count) for state, count in agent.store.counts().items())
    )
    shares = [
        live.events.share_done
        for live in agent.live.values()
        if not live.parent and live.events.share_done is not None
    ]
    yield _gauge("jobs_progress_ratio", "The mean, of live jobs that show one", fmean(shares or [0]))
    for histogram in agent.timings:
        yield from histogram.collect()
    accounts = agent.ledger.accounts.values()
    yield _counter("spent_units", "Token units paid for receipts", sum(account.owed for account in accounts))
    yield _gauge("in_channels_units", "Deposited and unspent", sum(a.unspent for a in accounts))
    yield _gauge("providers_known", "Hosts with a current record", len(selling))
    yield _gauge("connections", "To peers", connections)
    yield from _market(offer for listing in selling for offer in listing.record.offers)


def _market(advertised: Iterable[Offer]) -> Iterator[Metric]:
    offers = defaultdict(list)
    for offer in advertised:
        family = offer.gpu.family if offer.gpu.family in FAMILIES else "other"
        offers[family].append(offer)
    counts = (([family], sum(offer.count for offer in each)) for family, each in offers.items())
    yield _labelled_gauge("market_gpus", "Advertised", ["family"], counts)
    for name, pick in _PRICES.items():
        prices = (([family], pick([offer.price for offer in each])) for family, each in offers.items())
        yield _labelled_gauge(f"market_{name}_price_units", "For a GPU-hour", ["family"], prices)
