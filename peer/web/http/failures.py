"""An API's error responses: plain JSON, with a status for each kind of error."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from meshpeer.peer.config.validation import describe
from meshpeer.protocol.errors import Forbidden, InputError, MeshError, NotFound

_STATUS = {InputError: 422, NotFound: 404, Forbidden: 403}
_MEANINGS = {
    400: "The body is malformed",
    401: "There is no valid token",
    403: "The token does not allow it",
    404: "There is no such thing",
    409: "It cannot be done now",
    413: "The body is too large",
    422: "The input is wrong",
}


class Failure(BaseModel):
    error: str


def failure(status: int, error: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"error": error}, status, headers)


def failure_of(error: MeshError) -> JSONResponse:
    return failure(_STATUS.get(type(error), 409), str(error))


def new_api(title: str, keys: list[str]) -> FastAPI:
    # FastAPI's explorer pages load scripts from the internet, so we serve our own.
    api = FastAPI(
        title=title,
        version="1",
        docs_url=None,
        redoc_url=None,
        openapi_url="/v1/openapi.json",
        responses={status: {"model": Failure, "description": about} for status, about in _MEANINGS.items()},
        redirect_slashes=False,
    )

    @api.exception_handler(MeshError)
    async def failed(request: Request, error: MeshError) -> JSONResponse:
        return failure_of(error)

    @api.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        return failure(error.status_code, error.detail, error.headers)

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        return failure(422, describe(list(error.errors()), keys))  # without the input, which may be secret

    return api
