"""The page on which a browser lends its GPU, and the operator's routes for it."""

import hmac
import json
import logging
import secrets
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import trio
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from fastapi.responses import FileResponse, Response
from pydantic import BaseModel, Field, ValidationError

from meshpeer.ledger.eip712 import checksummed
from meshpeer.peer.config.field_types import evm_address
from meshpeer.peer.config.keys import write_private
from meshpeer.peer.runtimes.browser.runtime import BrowserRuntime
from meshpeer.peer.runtimes.browser.tab import Tab
from meshpeer.peer.web.http.listeners import PORTS_TRIED, Listener
from meshpeer.peer.web.http.pages import STATIC
from meshpeer.peer.web.http.server import Public
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import InputError, LinkLost, MeshError, Refused

log = logging.getLogger(__name__)

FIRST_PORT = 4900
PAY_EVERY_S = 60
FILES = {
    "": STATIC / "volunteer/index.html",
    "challenge.wgsl": Path(str(files("meshpeer.gpu.proof") / "challenge.wgsl")),
    **{path.name: path for path in (STATIC / "volunteer").iterdir()},
    **{path.name.removesuffix(".gz"): path for path in (STATIC / "vendor/onnxruntime-web").glob("ort*")},
    **{name: STATIC / name for name in ("icon.svg", "style.css", "format.js", "vendor/pico/pico.min.css")},
}
TYPES = {"js": "text/javascript", "mjs": "text/javascript", "wasm": "application/wasm", "wgsl": "text/plain"}
HEADERS = {
    # Only our own files run, and they can talk to nobody else.
    "content-security-policy": "default-src 'none'; script-src 'self' 'wasm-unsafe-eval'; "
    "connect-src 'self'; style-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}


class Hello(BaseModel):
    link: Annotated[str, Field(max_length=100)]
    key: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    address: Annotated[str, Field(max_length=100)] = ""


class PageSocket:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def send(self, data: str | bytes) -> None:
        try:
            if isinstance(data, str):
                await self._socket.send_text(data)
            else:
                await self._socket.send_bytes(data)
        except (WebSocketDisconnect, RuntimeError):
            raise LinkLost("it has closed") from None

    async def receive(self) -> str | bytes:
        with suppress(RuntimeError):
            message = await self._socket.receive()
            if message["type"] == "websocket.receive":
                return message.get("text") or message.get("bytes") or b""
        raise LinkLost("it has closed")


class Volunteering:
    """Serves the volunteers' page. Its port opens when the operator asks for a link, and at later starts."""

    def __init__(self, browsers: BrowserRuntime, home: Path, nursery: trio.Nursery) -> None:
        self._browsers = browsers
        self._pool = browsers.pool
        self._settings = browsers.settings
        self._state_file = home / "volunteers.json"
        self._link = ""
        page = FastAPI(openapi_url=None)
        page.websocket("/socket")(self._serve_tab)
        page.get("/terms")(self._terms)
        page.get("/{name:path}")(self._file)
        self._listener = Listener(page, nursery)
        self._lock = trio.Lock()

    def add_to(self, api: FastAPI) -> None:
        api.post("/v1/volunteers")(self.open)
        api.delete("/v1/volunteers")(self.close)

    async def run(self) -> None:
        if self._state_file.exists():
            try:
                await self.open()
            except MeshError as error:
                log.error("volunteers cannot come: %s", error)
        while True:
            await trio.sleep(PAY_EVERY_S)
            await self._pool.pay(self._settings.pay_above)

    async def open(self, pay: bool = False) -> dict[str, Any]:
        settings, accounts = self._settings, self._pool.accounts
        async with self._lock:
            if not self._listener.at:
                stored = json.loads(self._state_file.read_bytes()) if self._state_file.exists() else {}
                self._link = stored.get("link") or secrets.token_urlsafe(16)
                usual = [stored.get("port", FIRST_PORT), *range(FIRST_PORT, FIRST_PORT + PORTS_TRIED)]
                ports = [settings.port] if settings.port else usual
                at = await self._listener.open_first(
                    [Public(settings.address, n, settings.tls_cert, settings.tls_key) for n in ports]
                )
                write_private(self._state_file, json.dumps({"link": self._link, "port": at.port}).encode())
        if pay:
            await self._pool.pay(0, retry_now=True)
        assert isinstance(self._listener.at, Public)
        return {
            "url": f"{(settings.url or self._listener.at.url).rstrip('/')}/#{self._link}",
            "connected": len(self._pool.tabs),
            "price": self._browsers.price,
            "purse": checksummed(accounts.payout_key.address),
            "problem": accounts.payouts.problem if accounts.payouts else None,
            "accounts": [
                each._asdict() | {"dropped": bool(each.dropped), "paid_to": accounts.paid_to(each.key)}
                for each in accounts.all()
            ],
        }

    async def close(self) -> dict[str, None]:
        async with self._lock:
            self._state_file.unlink(missing_ok=True)
            await self._listener.close()
        return {"url": None}

    async def _terms(self) -> dict[str, object]:
        settings, mesh = self._settings, self._browsers.system.mesh
        hourly = self._browsers.price * settings.share_percent // 100
        return {
            "network": mesh.name,
            "play": mesh.is_devnet,
            "hourly": hourly,
            "pay_above": settings.pay_above,
        }

    async def _file(self, name: str) -> Response:
        path = FILES.get(name)
        if path is None:
            return Response(status_code=404)
        packed = {"content-encoding": "gzip"} if path.suffix == ".gz" else {"cache-control": "no-cache"}
        return FileResponse(path, headers=HEADERS | packed, media_type=TYPES.get(name.rpartition(".")[2]))

    async def _serve_tab(self, raw: WebSocket) -> None:
        await raw.accept()
        socket = PageSocket(raw)
        with suppress(LinkLost, ValidationError, trio.TooSlowError):
            with trio.fail_after(limits.DIAL_S):
                hello = Hello.model_validate_json(await socket.receive())
            try:
                if not hmac.compare_digest(hello.link.encode(), self._link.encode()):
                    raise Refused("This link is not complete, or no longer works. Ask for a new one.")
                address = evm_address(hello.address.strip()) if hello.address.strip() else None
                tab = Tab(socket, digest(hello.key.encode()).hex(), self._pool.memory)
                await self._pool.host(tab, address)
            except (Refused, InputError) as error:
                with trio.fail_after(limits.DIAL_S):
                    await socket.send(json.dumps({"kind": "bye", "reason": str(error)}))
        with suppress(RuntimeError, WebSocketDisconnect), trio.move_on_after(1):
            await raw.close()
