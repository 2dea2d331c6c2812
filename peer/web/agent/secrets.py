"""Storing secrets for good, in a file that only its owner can read. No route gives a value back."""

from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Body, FastAPI, Request
from pydantic import BaseModel, ValidationError

from meshpeer.peer.buyer.job.field_types import Argument, VariableName
from meshpeer.peer.buyer.job.secrets import OWNER, Secrets
from meshpeer.peer.config.keys import read_private, write_private
from meshpeer.peer.web.http.auth import caller_of
from meshpeer.protocol.errors import FileError, InputError, MeshError, NotFound

SECRETS_OF_USER = 200


class _Stored(BaseModel):
    version: Literal[1] = 1
    users: dict[str, dict[str, str]]


class SecretView(BaseModel):
    name: str


class SecretRoutes:
    def __init__(self, secrets: Secrets, home: Path) -> None:
        self._secrets = secrets
        self._path = home / "secrets.json"
        if self._path.exists():
            try:
                secrets.replace(_Stored.model_validate_json(read_private(self._path)).users)
            except ValidationError:
                raise MeshError(f"{self._path} is damaged, or is from a newer meshpeer.") from None

    def add_to(self, api: FastAPI) -> None:
        routes = APIRouter(tags=["secrets"])
        routes.get("/v1/secrets")(self.names)
        routes.put("/v1/secrets/{name}")(self.set)
        routes.delete("/v1/secrets/{name}")(self.remove)
        api.include_router(routes)

    def _of(self, request: Request) -> dict[str, str]:
        return dict(self._secrets.by_user.get(caller_of(request).name or OWNER, {}))

    def _save(self, request: Request, values: dict[str, str]) -> None:
        users = {user: dict(theirs) for user, theirs in self._secrets.by_user.items()}
        users[caller_of(request).name or OWNER] = values
        try:
            write_private(self._path, _Stored(users=users).model_dump_json().encode())
        except OSError as error:
            raise FileError(f"Cannot write {self._path.name}: {error.strerror}.") from None
        self._secrets.replace(users)

    async def names(self, request: Request) -> list[SecretView]:
        """List the names of the caller's secrets."""
        return [SecretView(name=name) for name in sorted(self._of(request))]

    async def set(
        self, name: VariableName, value: Annotated[Argument, Body(embed=True)], request: Request
    ) -> SecretView:
        """Store a secret. Any job of the caller's that is paused for lack of it resumes."""
        values = self._of(request) | {name: value}
        if len(values) > SECRETS_OF_USER:
            raise InputError(f"You have {SECRETS_OF_USER} stored secrets, which is the limit. Remove one.")
        self._save(request, values)
        return SecretView(name=name)

    async def remove(self, name: str, request: Request) -> SecretView:
        """Remove a secret. Jobs that already have it keep it until the agent stops."""
        values = self._of(request)
        if values.pop(name, None) is None:
            raise NotFound(f"There is no stored secret {name!r:.40}. `meshctl secret list` shows them.")
        self._save(request, values)
        return SecretView(name=name)
