"""The lock that lets only one process have a role in a home."""

import fcntl
import os
import threading
import time

from meshpeer.sdk.home import WAIT_FOR_PROBES_S, Home


def test_a_probe_is_not_mistaken_for_an_owner(tmp_path):
    home = Home(tmp_path)
    with open(tmp_path / "provider.lock", "w") as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)  # as `holder` does, but for longer
        release = threading.Timer(0.1, fcntl.flock, (probe, fcntl.LOCK_UN))
        release.start()
        lock = home.lock("provider")
        release.join()
    assert lock is not None
    assert home.holder("provider") == os.getpid()
    os.close(lock)
    assert home.holder("provider") is None


def test_an_owned_lock_is_refused_without_waiting(tmp_path):
    home = Home(tmp_path)
    lock = home.lock("provider")
    began = time.monotonic()
    assert home.lock("provider") is None
    assert time.monotonic() - began < WAIT_FOR_PROBES_S
    os.close(lock)
