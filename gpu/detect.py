"""Finding this machine's GPUs."""

from meshpeer.gpu.amd import AmdGpus
from meshpeer.gpu.backend import Gpus
from meshpeer.gpu.nvidia import NvidiaGpus
from meshpeer.protocol.errors import MeshError


def detect() -> Gpus:
    why = "NVML lists no card"
    try:
        nvidia = NvidiaGpus()
        if nvidia.devices:
            return nvidia
    except MeshError as error:
        why = str(error)
    amd = AmdGpus()
    if amd.devices:
        return amd
    raise MeshError(
        f"No GPU was found ({why}; no AMD card in /sys). Check that nvidia-smi or rocm-smi sees one, "
        "or set up a relay alone with `meshpeer init --relay`."
    )
