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
    """Make a certificate and its key, as PEM. Clients check only the fingerprint, not names or dates."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=meshpeer agent")
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + private


def _likely_address() -> str:
    ips = [each.ip for each in own_interfaces() if each.version == 4]
    return str(min(ips, key=lambda ip: (ip.is_loopback, is_private(ip)), default="127.0.0.1"))


class Sharing:
    def __init__(self, api: FastAPI, listener: Listener, home: Path) -> None:
        self._listener = listener
        self._file = home / "share.json"
        self._pem = home / "share.pem"
        self._settings: dict[str, Any] = json.loads(self._file.read_bytes()) if self._file.exists() else {}
        api.post("/v1/agent/share", tags=["node"])(self.share)
        api.delete("/v1/agent/share", tags=["node"])(self.unshare)

    def is_owners(self, digest: str) -> bool:
        return digest == self._settings.get("token_digest")

    def token(self, secret: str) -> str | None:
        """Return a token with the secret, our address and our fingerprint. None if we are not shared."""
        if not self._settings:
            return None
        certificate = self._pem.read_text().partition("-----BEGIN PRIV")[0]
        fingerprint = sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()
        return f"meshagent://{secret}@{self._settings['address']}:{self._settings['port']}/{fingerprint}"

    async def resume(self) -> None:
        try:
            if self._settings:
                await self._listener.open(
                    Guarded(self._settings["listen"], self._settings["port"], str(self._pem))
                )
        except MeshError as error:  # its jobs must go on all the same
            log.error("the agent is not shared: %s", error)

    async def share(
        self,
        request: Request,
        listen: Annotated[str, Body()] = "0.0.0.0",
        port: Annotated[int, Body(ge=1, le=65_535)] = PORT,
        address: Annotated[str | None, Body(pattern=r"^[A-Za-z0-9.:-]{1,253}$")] = None,
    ) -> dict[str, str]:
        """Share the agent over TLS, and return a new token for its owner.

        The owner's earlier token stops working. `address` is the address to which clients connect.
        """
        require_local(request, "change how the agent is shared")
        try:
            address = address or (_likely_address() if ip_address(listen).is_unspecified else listen)
        except ValueError:
            raise InputError(f"{listen!r:.60} is not an IP address to listen on.") from None
        if not self._pem.exists():  # it is kept, since the team's tokens name it
            write_private(self._pem, _new_certificate())
        await self._listener.open(Guarded(listen, port, str(self._pem)))
        secret = secrets.token_hex(24)
        host = f"[{address}]" if ":" in address else address
        self._settings = {
            "listen": listen,
            "port": port,
            "address": host,
            "token_digest": token_digest(secret),
        }
        write_private(self._file, json.dumps(self._settings).encode())
        return {"token": str(self.token(secret))}

    async def unshare(self, request: Request) -> None:
        require_local(request, "change how the agent is shared")
        self._settings = {}
        self._file.unlink(missing_ok=True)
        await self._listener.close()
