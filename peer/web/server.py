"""Serving an ASGI app on a private Unix socket or a loopback port, with errors as plain JSON."""

import logging
import os
import socket
from pathlib import Path
from typing import Any

import trio
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from hypercorn.config import Config
from hypercorn.trio import serve as run_hypercorn

from meshpeer.peer.settings import describe
from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError, MeshError, NotFound

BODY_BYTES = 8 * limits.MIB
_STATUS = {InputError: 422, NotFound: 404}


def new_api(title: str, keys: list[str]) -> FastAPI:
    # The explorer pages load scripts from the internet, so they are off.
    api = FastAPI(title=title, version="1", docs_url=None, redoc_url=None, openapi_url="/v1/openapi.json")

    @api.exception_handler(MeshError)
    async def failed(request: Request, error: MeshError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, _STATUS.get(type(error), 409))

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        return JSONResponse(
            {"error": describe(list(error.errors()), keys)}, 422
        )  # no input: it may be secret

    return api


def _bounded(app: Any) -> Any:
    async def bounded(scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope.get("headers", ()))
        if int(headers.get(b"content-length", 0)) > BODY_BYTES or b"transfer-encoding" in headers:
            refusal = JSONResponse({"error": "A request must state its length, of at most 8 MiB."}, 413)
            return await refusal(scope, receive, send)
        await app(scope, receive, send)
        return None

    return bounded


def _listen(where: Path | int) -> socket.socket:
    try:
        if isinstance(where, int):
            return socket.create_server(("127.0.0.1", where))
        where.unlink(missing_ok=True)  # we hold the home's lock, so it is stale
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(where))
        os.chmod(where, 0o600)  # nobody can connect before `listen`
        listener.listen()
    except OSError as error:
        raise MeshError(f"Cannot listen on {where}: {error.strerror}.") from None
    return listener


async def serve(app: Any, where: Path | int, task_status: trio.TaskStatus[None]) -> None:
    config = Config()
    config.bind = [f"fd://{_listen(where).detach()}"]
    config.backlog = 1024
    config.keep_alive_timeout = 3600
    config.keep_alive_max_requests = 2**62
    config.include_date_header = config.include_server_header = False
    config.errorlog = logging.getLogger("hypercorn")
    config.errorlog.setLevel(logging.WARNING)
    task_status.started()
    await run_hypercorn(_bounded(app), config)
