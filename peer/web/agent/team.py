"""Named tokens: making them, and what their holders may reach."""

import re
import secrets
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Request

from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.buyer.job.field_types import Units
from meshpeer.peer.buyer.team import Kind, Member
from meshpeer.peer.web.agent.sharing import Sharing
from meshpeer.peer.web.http.auth import Caller, require_local, token_digest
from meshpeer.peer.web.http.listeners import LoopbackListener
from meshpeer.peer.web.views import TokenView
from meshpeer.protocol.errors import Forbidden, InputError, MeshError

MEMBERS = 1000
# All else is refused, so a new route is the owner's alone until it is listed here.
_OPEN = {
    "member": re.compile(
        r"/v1/(openapi\.json|me|agent|offers|outside|bids|events|jobs|sweeps|secrets|"
        r"(quotes|uploads|sessions|secrets)/.*)"
    ),
    "metrics": re.compile(r"/metrics|/v1/(discovery|hosts/\w+/metrics)"),
}
_OF_A_JOB = re.compile(r"(/v1/(?:jobs|sweeps)/)([^/]+)(.*)", re.DOTALL)


class NewToken(TokenView):
    token: str  # for `meshctl agent connect`
    secret: str  # for `Authorization: Bearer`
    url: str  # of the API, on this machine


def authorize(agent: Agent, caller: Caller, scope: Any) -> None:
    if caller.kind == "member" and (found := _OF_A_JOB.fullmatch(scope["path"])):
        scope["path"] = f"{found[1]}{agent.find(found[2], caller.name).id}{found[3]}"
    elif caller.kind in _OPEN and not _OPEN[caller.kind].fullmatch(scope["path"]):
        raise Forbidden(f"The token {caller.name!r} does not allow that. Ask the agent's owner.")


class TeamRoutes:
    def __init__(self, agent: Agent, sharing: Sharing, loopback: LoopbackListener) -> None:
        self._agent, self._team, self._sharing, self._loopback = agent, agent.team, sharing, loopback

    def add_to(self, api: FastAPI) -> None:
        routes = APIRouter(tags=["tokens"])
        routes.get("/v1/tokens")(self.tokens)
        routes.post("/v1/tokens", status_code=201)(self.create)
        routes.patch("/v1/tokens/{name}")(self.set_limit)
        routes.delete("/v1/tokens/{name}")(self.revoke)
        api.include_router(routes)

    def identify(self, digest: str) -> Caller | None:
        if member := self._team.holder(digest):
            return Caller(member.kind, member.name)
        return Caller("owner") if self._sharing.is_owners(digest) else None

    def view(self, member: Member) -> TokenView:
        spent, reserved = self._team.use_of(member.name)
        left = max(member.credit - spent - reserved, 0)
        return TokenView(
            name=member.name,
            kind=member.kind,
            revoked=not member.digest,
            limit=member.credit,
            spent=spent,
            reserved=reserved,
            left=left,
        )

    async def _save(self, member: Member) -> TokenView:
        self._team.save(member)
        await self._agent.system.db.flush()
        return self.view(member)

    async def tokens(self) -> list[TokenView]:
        return list(map(self.view, self._team.members.values()))

    async def create(
        self,
        request: Request,
        name: Annotated[str, Body()],
        limit: Annotated[Units, Body()] = 0,
        kind: Annotated[Kind, Body()] = "member",
    ) -> NewToken:
        """A name that was revoked keeps its jobs, and what they cost."""
        require_local(request, "make tokens")
        if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,39}", name):
            raise InputError(
                "A token's name is up to 40 small letters, digits, dots, dashes and underscores."
            )
        if name in self._team.members and self._team.members[name].digest:
            raise InputError(f"There is already a token named {name!r}. To replace it, revoke it first.")
        if len(self._team.members) >= MEMBERS:
            raise MeshError(f"There are {MEMBERS:,} tokens, which is the limit.")
        url, secret = await self._loopback.url(), secrets.token_hex(24)
        view = await self._save(Member(name, kind, token_digest(secret), limit))
        token = self._sharing.token(secret) or f"meshagent://{secret}@{url.removeprefix('http://')}/"
        return NewToken(**dict(view), token=token, secret=secret, url=url)

    async def set_limit(self, name: str, limit: Annotated[Units, Body(embed=True)]) -> TokenView:
        """The new total. Jobs that are under way keep their budgets."""
        return await self._save(self._team.find(name)._replace(credit=limit))

    async def revoke(self, name: str) -> TokenView:
        """Its jobs go on, and what it has open is closed."""
        return await self._save(self._team.find(name)._replace(digest=None))
