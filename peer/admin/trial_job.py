"""The small job with which `meshpeer doctor` tries a runtime."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from meshpeer.gpu.backend import Gpu
from meshpeer.peer.config.settings import ProviderSettings
from meshpeer.peer.interfaces.runtime import JOB_FOLDERS, Runtime, Task
from meshpeer.peer.provider.provider import Provider
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.records import Offer


async def run_trial_job(
    runtime: Runtime, settings: ProviderSettings, lease: str, gpus: Sequence[Gpu], folder: Path
) -> str:
    """Return what was seen to work. Raises MeshError with the fix, if something did not."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ExitStack() as stack:
        for name in JOB_FOLDERS:
            Path(scratch, name).mkdir()
        runtime.hold(lease, gpus, Path(scratch))
        stack.callback(runtime.release, lease)
        output = bytearray()
        command = ["nvidia-smi", "-L"] if gpus[0].vendor == "nvidia" else ["true"]
        try:
            image = (
                await runtime.pull(None, None, lambda *_: None, lease) if runtime.kind.needs_image else None
            )
        except MeshError as error:
            setting = f"`{settings.runtime}.default_image` ({settings.containers.default_image})"
            raise MeshError(f"{setting} cannot be used: {error}.") from None
        try:
            job = await runtime.start(Task(lease, command, {}, gpus, Path(scratch), image))
        except MeshError as error:
            raise MeshError(f"{error}. NVIDIA GPUs need the NVIDIA Container Toolkit.") from None
        if (await job.wait(lambda stream, data: output.extend(data))).code:
            text = output.decode(errors="replace").strip()
            raise MeshError(f"A job's `{' '.join(command)}` failed: {text:.200}")
    if problem := runtime.network_problem:
        raise MeshError(f"Jobs get no network: {problem}. Fix that, or set `docker.internet = false`.")
    return f"a job ran in a {runtime.name}"


async def run_in_provider(provider: Provider, settings: ProviderSettings) -> str | None:
    """Run it as a buyer's job would be run, on a GPU that is held for it. Returns None if none is free."""
    provider.health.distrust()
    await provider.health.check()
    if provider.health.fault:
        raise MeshError(provider.health.fault.advice)
    inventory, lease = provider.inventory, os.urandom(16).hex()
    for kind in dict.fromkeys(gpu.kind for gpu in inventory.own):
        if gpus := inventory.reserve(Offer(gpu=kind, count=1, price=0), lease):
            try:
                runtime = provider.backends.default.runtime
                return await run_trial_job(runtime, settings, lease, gpus, provider.system.folder)
            finally:
                inventory.release(lease)
    return None
