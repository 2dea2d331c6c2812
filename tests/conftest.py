"""`pytest -m hardware` loads only tests/hardware, so it needs few packages."""

import os


def _hardware_only(config):
    return config.option.markexpr == "hardware"


def pytest_configure(config):
    if not _hardware_only(config):
        os.environ.setdefault(
            "OPENBLAS_NUM_THREADS", "1"
        )  # its threads would spin on the other worker's core
        config.pluginmanager.import_plugin("networks")


def pytest_ignore_collect(collection_path, config):
    return (
        _hardware_only(config) and collection_path.is_file() and collection_path.parent.name != "hardware"
    ) or None
