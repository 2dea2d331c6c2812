async def check_backend(gpus):
    """What the provider relies on, from any backend."""
    devices = {gpu.handle: gpu for gpu in gpus.devices}
    assert 0 < len(devices) == len(gpus.devices)
    for gpu in gpus.devices:
        assert gpu.kind.model
        assert gpu.kind.vram_bytes >= 2**30
        assert all(gpu.handle in devices[other].links for other in gpu.links)
    states = await gpus.survey(gpus.devices)
    for gpu, state in zip(gpus.devices, states, strict=True):
        assert (state.reading.memory_bytes or 0) <= gpu.kind.vram_bytes
    assert len(await gpus.survey(gpus.devices[-1:])) == 1
