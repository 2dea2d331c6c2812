"""What an operator sees of a running host, and may change: from the machine itself, or over the mesh."""

import json
import shutil
import socket
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from meshpeer.peer.admin import network_status
from meshpeer.peer.admin.machine_load import read_load
from meshpeer.peer.config.keys import write_private
from meshpeer.peer.config.settings import ProviderSettings
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.net.network import Libp2pNetwork
from meshpeer.peer.provider.payments.earnings import totals
from meshpeer.peer.provider.provider import Provider
from meshpeer.peer.provider.status import describe
from meshpeer.protocol import limits
from meshpeer.protocol.admin import AdminRequest, Report
from meshpeer.protocol.codec import dump, load, validate
from meshpeer.protocol.errors import InputError, Refused
from meshpeer.protocol.money import format_usdc

DAYS = 30
RECOUNT_S = 10


class HostAdmin:
    def __init__(
        self, provider: Provider, network: Libp2pNetwork, settings: ProviderSettings, home: Path
    ) -> None:
        self._provider = provider
        self._network = network
        self._settings = settings
        self._drain_flag = home / "draining"
        self._price_file = home / "price.json"
        self._configured = repr(settings.policy.pricing)
        self._days: list[dict[str, object]] = []
        self._days_counted_at = 0.0
        provider.other_handlers[AdminRequest] = self._answer
        if self._price_file.exists():
            stored = json.loads(self._price_file.read_bytes())
            # An edit of the configured price cancels the one that the operator set.
            self._set_price(stored["price"] if stored["over"] == self._configured else None)

    async def _answer(self, link: Link, request: AdminRequest) -> None:
        if not any(key.partition(".")[0] == link.peer for key in self._settings.operators):
            raise Refused("you are not one of its operators")
        link.stream.set_priority(True)
        await link.send(self.administer(request))

    def administer(self, request: AdminRequest) -> Report:
        if request.price is not None:
            self._set_price(None if request.price == "configured" else request.price)
        if request.draining is not None:
            if request.draining:
                self._drain_flag.touch()
            else:
                self._drain_flag.unlink(missing_ok=True)
            self._provider.drain(request.draining)
        return self.report()

    def _set_price(self, price: int | None) -> None:
        settings = self._settings
        pricing = self._settings.policy.pricing
        if price is None:
            self._price_file.unlink(missing_ok=True)
        elif not (price and settings.charges):
            # Such a change affects who may run jobs, and what must be proved.
            raise InputError("To change between free and paid, edit meshpeer.toml and restart.")
        elif price < settings.min_price:
            raise InputError(
                f"That is below this host's `min_price` of {format_usdc(settings.min_price)} USDC."
            )
        else:
            write_private(self._price_file, json.dumps({"price": price, "over": self._configured}).encode())
            pricing = replace(pricing, default=price, by_model=(), follow_percent=None)
        self._provider.inventory.reprice(pricing)

    def _recent_days(self, now: datetime) -> list[dict[str, object]]:
        if abs(now.timestamp() - self._days_counted_at) > RECOUNT_S:
            lines = self._provider.ledger.books.lines("day", now.date() - timedelta(DAYS - 1), now.date())
            self._days_counted_at = now.timestamp()
            self._days = [{"day": line.key, "amount": line.amount} for line in lines]
        return self._days

    def report(self) -> Report:
        provider = self._provider
        now = datetime.now(UTC)
        status = describe(self._provider, network_status.advice(self._network, self._settings))
        claimed, unclaimed = totals(provider.ledger)
        fields = status | {
            "name": socket.gethostname(),
            "region": self._settings.region,
            "repriced": self._price_file.exists(),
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
