"""Which images a buyer may run and which networks a job may reach, on any container engine."""

import ipaddress
import re
import socket
from fnmatch import fnmatchcase

import trio

from meshpeer.peer.config.settings import ContainerSettings
from meshpeer.peer.interfaces.runtime import UnsuitableImage, UnusableSource, WrongArchitecture
from meshpeer.peer.net.local_addresses import own_interfaces
from meshpeer.protocol.addresses import PRIVATE, Ip
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.images import HUB, Image, parse_image

# If NVIDIA's runtime is the default, each of these variables adds devices, so we clear them.
# An InfiniBand device would let a job bypass the firewall.
TOOLKIT_SWITCHES = {
    f"NVIDIA_{name}": ""
    for name in (
        "MOFED",
        "GDS",
        "NVSWITCH",
        "GDRCOPY",
        "IMEX_CHANNELS",
        "MIG_CONFIG_DEVICES",
        "MIG_MONITOR_DEVICES",
    )
}
NOBODY = 65534
NO_SUCH_IMAGE = "no such image, or it is private and the login (--registry-login) is not good for it"
RESTRICTED = (
    "Jobs run as an unprivileged user on a read-only image. "
    "Many images fail that way, so buyers prefer other hosts."
)
_MISSING = (
    r"not found|manifest unknown|does not exist|denied|unauthorized|no basic auth|authentication required"
)
_OTHER_ARCHITECTURE = r"no matching manifest|no match for platform"
_DAMAGED = r"failed to register layer|layer verification failed|unsupported media type"


def forbidden_networks(extra: tuple[str, ...]) -> list[ipaddress.IPv4Network]:
    """List the IPv4 networks that a job may not reach.

    This machine's own subnets are included, since an operator's LAN may have public addresses.
    """
    named = (
        ipaddress.ip_network(text, strict=False)
        for text in (*PRIVATE, *extra, *own_interfaces(with_bridges=True))
    )
    return list(
        ipaddress.collapse_addresses(each for each in named if isinstance(each, ipaddress.IPv4Network))
    )


def is_public(ip: Ip, settings: ContainerSettings) -> bool:
    """Whether a job in a container could reach the address. It has only the IPv4 internet."""
    return ip.version == 4 and not any(ip in each for each in forbidden_networks(settings.deny_networks))


def listed(image: Image, patterns: tuple[str, ...]) -> bool:
    """Whether any pattern matches the image. A pattern may leave out the tag, and Docker Hub's name."""
    names = [
        name.removeprefix(prefix)
        for name in (str(image), image.repository)
        for prefix in ("", f"{HUB}/", f"{HUB}/library/")
    ]
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def allowed_image(reference: str | None, settings: ContainerSettings) -> Image:
    image = parse_image(reference or settings.default_image)
    if listed(image, settings.deny_images) or (reference and not listed(image, settings.allow_images)):
        raise UnsuitableImage("it does not allow that image")
    return image


async def refuse_private(registry: str, settings: ContainerSettings) -> None:
    """Refuse a registry on a private network. The engine's pulls do not go through the jobs' firewall."""
    if registry in settings.private_registries:
        return
    try:
        found = await trio.socket.getaddrinfo(registry.partition(":")[0], 443, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise MeshError(f"it cannot look up {registry}") from None
    forbidden = forbidden_networks(settings.deny_networks)
    for ip in (ipaddress.ip_address(info[4][0]) for info in found):
        ip = getattr(ip, "ipv4_mapped", None) or ip
        if any(ip in network for network in forbidden) or (ip.version == 6 and not ip.is_global):
            raise UnsuitableImage(f"it does not pull from {registry}, which is on a private network")


def pull_failure(message: str) -> MeshError:
    """Tell from the engine's message whose fault it is that a pull failed."""
    if re.search(_OTHER_ARCHITECTURE, message):  # first, since containerd adds "not found" to this
        return WrongArchitecture("the image is not built for its CPU")
    if re.search(_DAMAGED, message) and "no space left" not in message:
        return UnsuitableImage(f"it cannot unpack the image: {message:.300}")
    if "toomanyrequests" in message:
        return UnsuitableImage("its registry limits its rate of pulls")
    if re.search(_MISSING, message, re.IGNORECASE):
        return UnusableSource(NO_SUCH_IMAGE)
    return MeshError(f"the pull failed: {message:.300}")
