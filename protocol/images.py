"""References to container images."""

import re
from typing import NamedTuple

from meshpeer.protocol.errors import InputError

HUB = "docker.io"

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = (
    rf"(?P<path>{_PART}(?:/{_PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?"
)


class Image(NamedTuple):
    registry: str
    path: str
    version: str  # a tag, or a digest

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"

    def __str__(self) -> str:
        separator = "@" if ":" in self.version else ":"  # Only a digest contains a colon.
        return f"{self.repository}{separator}{self.version}"


def parse_image(reference: str) -> Image:
    """Parse a reference, and fill in its default registry, namespace and tag.

    The same rules then apply to `ubuntu` and to `docker.io/library/ubuntu:latest`.
    """
    first, slash, rest = reference.partition("/")
    if slash and (first == "localhost" or "." in first or ":" in first):
        registry = first.lower()
    else:
        registry = HUB
        rest = reference
    match = re.fullmatch(_REFERENCE, rest, re.ASCII) if len(reference) <= 400 else None
    if not match or not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?(:\d{1,5})?", registry):
        raise InputError(f"{reference!r:.80} is not an image's name. Write it like pytorch/pytorch:latest.")
    if registry in ("index.docker.io", "registry-1.docker.io"):
        registry = HUB
    path = match["path"]
    if registry == HUB and "/" not in path:
        path = f"library/{path}"
    return Image(registry, path, match["digest"] or match["tag"] or "latest")


def check_image(reference: str) -> str:
    parse_image(reference)
    return reference
