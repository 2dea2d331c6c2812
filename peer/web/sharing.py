"""Letting another machine drive the agent. Its token holds the secret, and names our certificate."""

import datetime
import json
import logging
import secrets
from hashlib import sha256
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

import trio
from fastapi import Body, FastAPI, Request

from meshpeer.peer.interfaces import own_interfaces
from meshpeer.peer.keys import write_private
from meshpeer.peer.web.server import Public, require_local, serve
from meshpeer.protocol.addresses import is_private
from meshpeer.protocol.errors import InputError, MeshError

log = logging.getLogger(__name__)

PORT = 4802


def _new_certificate() -> tuple[bytes, str]:
    """With its key, and its fingerprint. The client checks that alone, so names and dates mean nothing."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=meshpeer agent")
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return made.public_bytes(pem) + private, made.fingerprint(hashes.SHA256()).hex()


def _likely_address() -> str:
    ips = [each.ip for each in own_interfaces() if each.version == 4]
    return str(min(ips, key=lambda ip: (ip.is_loopback, is_private(ip)), default="127.0.0.1"))


class Sharing:
    def __init__(self, api: FastAPI, home: Path, nursery: trio.Nursery) -> None:
        self._api, self._nursery = api, nursery
        self._file, self._pem = home / "share.json", home / "share.pem"
        self._serving, self._stopped = trio.CancelScope(), trio.Event()
        self._stopped.set()
        api.post("/v1/agent/share")(self.share)
        api.delete("/v1/agent/share")(self.unshare)

    async def resume(self) -> None:
        try:
            if self._file.exists():
                await self._listen(**json.loads(self._file.read_bytes()))
        except MeshError as error:  # its jobs must go on all the same
            log.error("the agent is not shared: %s", error)

    async def _listen(self, listen: str, port: int, token_digest: str) -> None:
        async def run(task_status: trio.TaskStatus[None]) -> None:
            self._stopped = trio.Event()
            try:
                with trio.CancelScope() as self._serving:
                    await serve(
                        self._api,
                        Public(listen, port, str(self._pem), str(self._pem), token_digest),
                        task_status,
                    )
            finally:
                self._stopped.set()

        await self._nursery.start(run)

    async def share(
        self,
        request: Request,
        listen: Annotated[str, Body()] = "0.0.0.0",
        port: Annotated[int, Body(ge=1, le=65_535)] = PORT,
        address: Annotated[str | None, Body(pattern=r"^[A-Za-z0-9.:-]{1,253}$")] = None,
    ) -> dict[str, str]:
        """Any earlier token stops working. `address` is where clients are to call."""
        try:
            address = address or (_likely_address() if ip_address(listen).is_unspecified else listen)
        except ValueError:
            raise InputError(f"{listen!r:.60} is not an IP address to listen on.") from None
        await self.unshare(request)
        (pem, fingerprint), secret = _new_certificate(), secrets.token_hex(24)
        write_private(self._pem, pem)
        await self._listen(listen, port, token_digest := sha256(secret.encode()).hexdigest())
        write_private(
            self._file, json.dumps({"listen": listen, "port": port, "token_digest": token_digest}).encode()
        )
        host = f"[{address}]" if ":" in address else address
        return {"token": f"meshagent://{secret}@{host}:{port}/{fingerprint}"}

    async def unshare(self, request: Request) -> None:
        require_local(request, "change how the agent is shared")
        self._file.unlink(missing_ok=True)
        self._serving.cancel()
        await self._stopped.wait()
