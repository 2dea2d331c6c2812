"""What an operator sees of a running host, and may change: from the machine itself, or over the mesh."""

import shutil
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

from meshpeer.peer.admin import network_status
from meshpeer.peer.admin.live_config import LiveConfig
from meshpeer.peer.admin.machine_load import read_load
from meshpeer.peer.config.settings import ProviderSettings
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.net.network import Libp2pNetwork
from meshpeer.peer.provider.payments.earnings import totals
from meshpeer.peer.provider.provider import Provider
from meshpeer.peer.provider.status import describe
from meshpeer.protocol import limits
from meshpeer.protocol.admin import AdminRequest, Report
from meshpeer.protocol.codec import dump, load, validate
from meshpeer.protocol.errors import Refused

DAYS = 30
RECOUNT_S = 10


class HostAdmin:
    def __init__(
        self, provider: Provider, network: Libp2pNetwork, settings: ProviderSettings, home: Path
    ) -> None:
        self._provider = provider
        self._network = network
        self.config = LiveConfig(provider, settings, home)
        self._drain_flag = home / "draining"
        self._days: list[dict[str, object]] = []
        self._days_counted_at = 0.0
        provider.other_handlers[AdminRequest] = self._answer

    async def _answer(self, link: Link, request: AdminRequest) -> None:
        if not any(key.partition(".")[0] == link.peer for key in self.config.settings.operators):
            raise Refused("you are not one of its operators")
        link.stream.set_priority(True)
        await link.send(self.administer(request))

    def administer(self, request: AdminRequest) -> Report:
        if request.price is not None:
            self.config.set_price(None if request.price == "configured" else request.price)
        if request.draining is not None:
            if request.draining:
                self._drain_flag.touch()
            else:
                self._drain_flag.unlink(missing_ok=True)
            self._provider.drain(request.draining)
        return self.report()

    def _recent_days(self, now: datetime) -> list[dict[str, object]]:
        if abs(now.timestamp() - self._days_counted_at) > RECOUNT_S:
            lines = self._provider.ledger.books.lines("day", now.date() - timedelta(DAYS - 1), now.date())
            self._days_counted_at = now.timestamp()
            self._days = [{"day": line.key, "amount": line.amount} for line in lines]
        return self._days

    def report(self) -> Report:
        provider = self._provider
        now = datetime.now(UTC)
        status = describe(self._provider, network_status.advice(self._network, self.config.settings))
        claimed, unclaimed = totals(provider.ledger)
        fields = status | {
            "name": socket.gethostname(),
            "region": self.config.settings.region,
            "repriced": self.config.live_price is not None,
            "advice": status["advice"][:64],
            "gpus": status["gpus"][: limits.GPUS],
            "leases": status["leases"][: limits.GPUS],
            "claimed": claimed,
            "unclaimed": unclaimed,
            "days": self._recent_days(now),
            "gas_gwei": None if status["gas_wei"] is None else min(status["gas_wei"] // 10**9, 2**61),
            "chain_warnings": len(provider.channels.chain_watcher.warnings) if provider.channels else 0,
            "connections": sum(self._network.traffic()["connections"].values()),
            **read_load()._asdict(),
            "disk_free_bytes": shutil.disk_usage(provider.system.folder).free,
            "at_ms": int(now.timestamp() * 1000),
        }
        return validate(Report, load(dump({name: fields[name] for name in Report.model_fields})))
