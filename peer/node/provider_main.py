"""Wiring a provider to the real machine: its GPUs, their benchmarks, and its runtime."""

import gc
import logging
import os
import random
import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import psutil
import trio

from meshpeer.gpu.backend import Gpu, Gpus, SimulatedGpus
from meshpeer.gpu.proof.prover_group import Workers
from meshpeer.gpu.proof.workers import open_workers
from meshpeer.ledger.chain import ChainDown
from meshpeer.ledger.store import Ledger
from meshpeer.peer.concurrency import race
from meshpeer.peer.config.chains import check_chain
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.config.settings import KubernetesSettings, ProviderSettings
from meshpeer.peer.interfaces.runtime import Runtime
from meshpeer.peer.node import adapters
from meshpeer.peer.provider.backends import Backend, Backends
from meshpeer.peer.runtimes.admission import forbidden_networks
from meshpeer.peer.runtimes.gpu_benchmarks import Benchmarks, by_kind
from meshpeer.peer.runtimes.netns.namespace import can_make
from meshpeer.peer.runtimes.process.runtime import ProcessRuntime
from meshpeer.protocol.addresses import Ip
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.records import WEBGPU, Machine

if TYPE_CHECKING:
    from meshpeer.peer.runtimes.kubernetes.runtime import KubernetesRuntime

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_gpus(
    settings: ProviderSettings | None, owner: str
) -> AsyncIterator[tuple[Gpus, Workers, list[Gpu]]]:
    """To measure them: the last are all of a machine's, or one of each kind in a cluster."""
    if settings and settings.kubernetes:
        async with _open_cluster(settings.kubernetes, owner) as cluster:
            if not cluster.devices:
                raise MeshError(" ".join(cluster.advice()))
            yield cluster, cluster.workers, [alike[0] for alike in by_kind(cluster.devices).values()]
    else:
        gpus = adapters.find_gpus(settings.simulate if settings else None)
        yield gpus, open_workers, list(gpus.devices)


def _open_cluster(
    settings: KubernetesSettings, owner: str
) -> AbstractAsyncContextManager["KubernetesRuntime"]:
    if find_spec("lightkube") is None:
        raise MeshError(
            "The Kubernetes client is not installed. Install meshpeer with its `kubernetes` extra."
        )
    from meshpeer.peer.runtimes.kubernetes.runtime import open_kubernetes

    return open_kubernetes(settings, owner)


@asynccontextmanager
async def open_runtime(
    settings: ProviderSettings, owner: str, folder: Path, gpus: int
) -> AsyncIterator[Runtime]:
    if settings.kubernetes:
        async with _open_cluster(settings.kubernetes, owner) as cluster:
            yield cluster
    elif settings.runtime == "process":
        fallback: Literal["shared"] | None = "shared" if settings.network.mesh.is_devnet else None
        async with aclosing(
            ProcessRuntime(settings.job_path, "private" if await can_make() else fallback)
        ) as process:
            yield process
    else:
        from meshpeer.peer.runtimes.docker.runtime import open_docker

        async with open_docker(settings.docker, owner, folder, gpus) as docker:
            yield docker


def _may_reach(settings: ProviderSettings, ip: Ip) -> bool:
    """As a job could: a container has only the IPv4 internet, and a plain process has all."""
    if settings.runtime == "process":
        return True
    return ip.version == 4 and not any(
        ip in each for each in forbidden_networks(settings.containers.deny_networks)
    )


def _with_proxy_identities(policy: Policy, host: Identity) -> Policy:
    """A buyer over HTTP is listed by its address."""

    def ids(listed: frozenset[str]) -> frozenset[str]:
        return frozenset(host.proxy_identity(name).id if name.startswith("0x") else name for name in listed)

    return replace(policy, allow=ids(policy.allow), deny=ids(policy.deny))


async def run_provider(home: Path, settings: ProviderSettings, socket: Path, draining: bool) -> None:
    from meshpeer.peer.admin.host_admin import HostAdmin
    from meshpeer.peer.cloud.price_feeds import OutsidePrices, run_for_gpu
    from meshpeer.peer.node.reachability import Reach
    from meshpeer.peer.provider.arbitrage import Arbitrage
    from meshpeer.peer.provider.inventory import GpuInventory
    from meshpeer.peer.provider.payments.x402_sales import X402Sales
    from meshpeer.peer.provider.provider import Provider
    from meshpeer.peer.runtimes.browser.accounts import Accounts
    from meshpeer.peer.runtimes.browser.pool import Pool
    from meshpeer.peer.runtimes.browser.runtime import BrowserRuntime
    from meshpeer.peer.transfer.download import WebDownloads
    from meshpeer.peer.web.http.server import Public, serve
    from meshpeer.peer.web.provider.app import metrics_app, provider_api
    from meshpeer.peer.web.provider.volunteers import Volunteering
    from meshpeer.peer.web.provider.x402 import x402_api

    local, network = settings.sell and not settings.kubernetes, settings.network
    gpus = adapters.find_gpus(settings.simulate) if local else SimulatedGpus([])
    workers: Workers = open_workers
    policy = _with_proxy_identities(settings.policy, adapters.keys_of(home, network, "provider").identity)
    with suppress(ChainDown):  # jobs are taken up all the same, and each node is checked when it answers
        if network.chain and settings.payout_address:
            await trio.to_thread.run_sync(check_chain, network.chain)
    stored, paid = Benchmarks(home, gpus, workers), by_kind(gpus.devices) if settings.charges else {}
    inventory = GpuInventory(
        gpus.devices, policy.pricing, {kind: await stored.of(alike) for kind, alike in paid.items()}
    )
    inventory.draining = draining
    if isinstance(gpus, SimulatedGpus):
        gpus.load = lambda handle: random.uniform(0.8, 1) * (handle in inventory.holders)
    async with AsyncExitStack() as stack:
        system, keys, net = await stack.enter_async_context(adapters.open_system(home, network, settings))
        runtime = await stack.enter_async_context(
            open_runtime(settings, system.identity.id, system.folder, len(gpus.devices))
        )
        nursery = await stack.enter_async_context(trio.open_nursery())
        if settings.kubernetes:
            from meshpeer.peer.runtimes.kubernetes.inventory_sync import sync_inventory

            gpus = cluster = cast("KubernetesRuntime", runtime)
            workers, system = cluster.workers, replace(system, files=cluster.files)
            speeds = Benchmarks(home, cluster, workers) if settings.charges else None
            await nursery.start(sync_inventory, cluster, inventory, speeds)
        if not runtime.network_isolation and settings.sell:
            lacks = "CAP_SYS_ADMIN" if settings.runtime == "docker" else "the right to make user namespaces"
            log.warning("it takes no services or multi-host jobs, for lack of %s", lacks)
        ledger = Ledger(system.db, system.mesh)
        channels = adapters.open_provider_channels(settings, keys, ledger, system.db, policy)
        machine = Machine(
            cpus=os.cpu_count() or 1,
            ram_bytes=psutil.virtual_memory().total,
            disk_bytes=shutil.disk_usage(system.folder).free,
            driver=gpus.driver,
            cuda=gpus.cuda,
            region=settings.region,
        )
        downloads = WebDownloads(partial(_may_reach, settings))
        pool = Pool(system, inventory, Accounts(system, channels, keys.wallet))
        browsers = BrowserRuntime(system, pool, settings.volunteers, policy.pricing.volunteers)
        backends = Backends(
            Backend(runtime, gpus, workers), {WEBGPU: Backend(browsers, browsers, browsers.workers)}
        )
        provider = Provider(
            system, policy, ledger, channels, inventory, backends, downloads, machine, network.contacts
        )
        host_admin = HostAdmin(provider, net, settings, home)
        prices = OutsidePrices(settings.outside, home, system.clock.now_ms)
        arbitrage = Arbitrage(
            system, policy, provider.monitor, prices.fresh, partial(run_for_gpu, system.folder)
        )
        await nursery.start(provider.run)
        nursery.start_soon(prices.keep_fresh)
        nursery.start_soon(arbitrage.run, int(1000 * psutil.boot_time()))
        nursery.start_soon(Reach(system, net, provider.discovery, provider.probes).run)
        if settings.metrics_port:
            await nursery.start(serve, metrics_app(host_admin), settings.metrics_port)
        if channels and (x402 := settings.x402):
            nursery.start_soon((x402_sales := X402Sales(provider, channels)).run)
            public = Public(x402.address, x402.port, x402.tls_cert, x402.tls_key)
            await nursery.start(serve, x402_api(x402_sales, x402.longest_job), public)
            log.info("selling over x402 at %s/v1/jobs", public.url)
        api = provider_api(provider, host_admin, net, settings, home, nursery)
        (volunteering := Volunteering(browsers, home, nursery)).add_to(api)
        nursery.start_soon(volunteering.run)
        await nursery.start(serve, api, socket)
        doing = " and ".join(["selling"] * settings.sell + ["relaying"] * bool(settings.relay)) or "listening"
        log.info(
            "%s on %s at %s/p2p/%s",
            doing,
            system.mesh.name,
            (*net.addrs, *settings.listen)[0],
            system.identity.id,
        )
        gc.freeze()  # as in the agent
        await adapters.signalled()
        log.info("stopping")
        await race(provider.leave, adapters.signalled)
        nursery.cancel_scope.cancel()
