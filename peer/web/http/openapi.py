"""What the API's description cannot work out from the routes alone."""

from typing import Any

from fastapi import FastAPI
from fastapi.responses import Response

OCTETS = "application/octet-stream"
_BINARY = {OCTETS: {"schema": {"type": "string", "format": "binary"}}}
TAKES_BYTES: dict[str, Any] = {"openapi_extra": {"requestBody": {"content": _BINARY}}}


def _gives(content: dict[str, Any]) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": content}}}


BYTES = _gives(_BINARY)
TEXT = _gives({"text/plain": {}})
EVENTS = _gives({"text/event-stream": {}})
MAY_FOLLOW: dict[str, Any] = {
    "responses": {200: {"description": "With `follow`: the log", "content": _BINARY}}
}


def ask_for_a_token(api: FastAPI) -> None:
    """Make the API's description say that every route needs a bearer token, and improve its summaries."""
    plain = api.openapi

    def described() -> dict[str, Any]:
        schema = plain()
        for methods in schema["paths"].values():
            for route in methods.values():
                # The docstring's first line says more than FastAPI's summary, which is the function's name.
                route["summary"] = route.get("description", route["summary"]).partition("\n")[0]
        schema.setdefault("components", {})["securitySchemes"] = {
            "token": {"type": "http", "scheme": "bearer"}
        }
        return schema | {"security": [{"token": []}]}

    vars(api)["openapi"] = described
