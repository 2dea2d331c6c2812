"""Telling whether a process of this machine has ended."""

import psutil


def is_running(process: psutil.Process) -> bool:
    """Return whether any thread of the process still runs, and so may hold its ports, locks and files."""
    try:
        if not process.is_running():
            return False
        # A process shows as a zombie as soon as its first thread ends.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
