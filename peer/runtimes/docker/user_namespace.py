"""Whether jobs may be root in their containers. They may only if that root is not the host's."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from meshpeer.peer.runtimes.admission import RESTRICTED

# With these, by their numbers in Linux, we can manage the files and processes of other users.
CAPABILITIES = {"CAP_CHOWN": 0, "CAP_DAC_OVERRIDE": 1, "CAP_FOWNER": 3, "CAP_KILL": 5, "CAP_SYS_PTRACE": 19}
TURN_ON = (
    'Add `"userns-remap": "default"` to /etc/docker/daemon.json, and run `systemctl restart docker`. '
    "Docker then hides its earlier images and containers until you take that line out."
)


class UserNamespace(NamedTuple):
    """The host's ids for a container's root. A container's other users follow them."""

    uid: int
    gid: int


def is_remapped(engine_info: Any) -> bool:
    return "name=userns" in (engine_info.get("SecurityOptions") or ())


def _missing_capabilities() -> list[str]:
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    effective = int(found[1], 16) if found else 0
    return [name for name, bit in CAPABILITIES.items() if not effective >> bit & 1]


def find_user_namespace(engine_info: Any) -> UserNamespace | str:
    """Return the engine's mapping, or else what the operator must do to have one that we can use."""
    # Docker keeps the data of each mapping in a folder that is named after it.
    ids = re.fullmatch(r"([1-9]\d*)\.([1-9]\d*)", Path(engine_info["DockerRootDir"]).name)
    if not (is_remapped(engine_info) and ids):
        return f"{RESTRICTED} {TURN_ON}"
    if engine_info["Driver"] != "overlay2":  # whose writable layer is a folder that we can measure
        return f'{RESTRICTED} Set `"storage-driver": "overlay2"` in /etc/docker/daemon.json.'
    if missing := _missing_capabilities():
        return f"{RESTRICTED} It lacks {', '.join(missing)}, which `sudo meshpeer install-service` gives it."
    return UserNamespace(int(ids[1]), int(ids[2]))
