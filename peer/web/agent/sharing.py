"""Letting another machine drive the agent. Its token holds the secret, and names our certificate."""

import datetime
import json
import logging
import secrets
import ssl
from hashlib import sha256
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Request

from meshpeer.peer.config.keys import write_private
from meshpeer.peer.net.local_addresses import own_interfaces
from meshpeer.peer.web.http.auth import require_local, token_digest
from meshpeer.peer.web.http.listeners import Listener
from meshpeer.peer.web.http.server import Guarded
from meshpeer.protocol.addresses import is_private
from meshpeer.protocol.errors import InputError, MeshError

log = logging.getLogger(__name__)

PORT = 4802


def _new_certificate() -> bytes:
    """With its key. The client checks its fingerprint alone, so names and dates mean nothing."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=meshpeer agent")
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return made.public_bytes(pem) + private


def _likely_address() -> str:
    ips = [each.ip for each in own_interfaces() if each.version == 4]
    return str(min(ips, key=lambda ip: (ip.is_loopback, is_private(ip)), default="127.0.0.1"))


class Sharing:
    def __init__(self, api: FastAPI, listener: Listener, home: Path) -> None:
        self._listener, self._file, self._pem = listener, home / "share.json", home / "share.pem"
        self._terms: dict[str, Any] = json.loads(self._file.read_bytes()) if self._file.exists() else {}
        api.post("/v1/agent/share", tags=["node"])(self.share)
        api.delete("/v1/agent/share", tags=["node"])(self.unshare)

    def is_owners(self, digest: str) -> bool:
        return digest == self._terms.get("token_digest")

    def token(self, secret: str) -> str | None:
        """With where to call, and whom to expect there. None while the agent is not shared."""
        if not self._terms:
            return None
        fingerprint = sha256(
            ssl.PEM_cert_to_DER_cert(self._pem.read_text().partition("-----BEGIN PRIV")[0])
        ).hexdigest()
        return f"meshagent://{secret}@{self._terms['address']}:{self._terms['port']}/{fingerprint}"

    async def resume(self) -> None:
        try:
            if self._terms:
                await self._listener.open(Guarded(self._terms["listen"], self._terms["port"], str(self._pem)))
        except MeshError as error:  # its jobs must go on all the same
            log.error("the agent is not shared: %s", error)

    async def share(
        self,
        request: Request,
        listen: Annotated[str, Body()] = "0.0.0.0",
        port: Annotated[int, Body(ge=1, le=65_535)] = PORT,
        address: Annotated[str | None, Body(pattern=r"^[A-Za-z0-9.:-]{1,253}$")] = None,
    ) -> dict[str, str]:
        """The owner's earlier token stops working. `address` is where clients are to call."""
        require_local(request, "change how the agent is shared")
        try:
            address = address or (_likely_address() if ip_address(listen).is_unspecified else listen)
        except ValueError:
            raise InputError(f"{listen!r:.60} is not an IP address to listen on.") from None
        if not self._pem.exists():  # it is kept, since the team's tokens name it
            write_private(self._pem, _new_certificate())
        await self._listener.open(Guarded(listen, port, str(self._pem)))
        secret, host = secrets.token_hex(24), f"[{address}]" if ":" in address else address
        self._terms = {"listen": listen, "port": port, "address": host, "token_digest": token_digest(secret)}
        write_private(self._file, json.dumps(self._terms).encode())
        return {"token": str(self.token(secret))}

    async def unshare(self, request: Request) -> None:
        require_local(request, "change how the agent is shared")
        self._terms = {}
        self._file.unlink(missing_ok=True)
        await self._listener.close()
