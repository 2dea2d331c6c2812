"""Reaching the provider of this home."""

from typing import Any

from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.version import VERSION
from meshpeer.sdk.client import Client, NotRunning
from meshpeer.sdk.home import Home


def provider_client() -> Client:
    """Raises MeshError if the provider is of another version, whose answers we might misread."""
    home = Home()
    if other := home.other_version("provider"):
        raise MeshError(
            f"The running provider is {other}, and this command is {VERSION}. Restart it, as with "
            "`systemctl restart meshpeer`. If the changelog says that the protocol changed, first run "
            "`meshpeer drain --wait`."
        )
    return Client(home.socket("provider"))


def not_running_text() -> str:
    return (
        f"No provider is running in {Home().path}. Start one with `meshpeer run`, "
        "or set MESHPEER_HOME to the folder of the one that you mean."
    )


def ask_provider(method: str, path: str, body: object = None) -> Any:
    try:
        return provider_client().call(method, path, body)
    except NotRunning:
        raise MeshError(not_running_text()) from None
