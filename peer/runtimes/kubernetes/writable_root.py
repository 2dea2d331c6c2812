"""Finding what a job has changed in its image, from inside its container. All of this blocks.

A pod cannot see its writable layer. So it compares the times of change of files, which no job can set.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from meshpeer.peer.runtimes.image_workdir import CLASH_SUFFIX, SYSTEM_FOLDERS
from meshpeer.peer.runtimes.kubernetes import pod_rpc

_KERNELS = "/dev", "/proc", "/sys"
_VOLUMES = pod_rpc.ROOT, pod_rpc.PYTHON_BUNDLE, pod_rpc.CREDENTIALS, "/tmp", "/var/tmp"
NOT_OF_THE_IMAGE = frozenset((*_KERNELS, *_VOLUMES))


def walk(folder: str, skipped: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield all that we can read under the folder. A folder comes before its contents."""
    pending = [folder]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.path not in skipped:
                    with suppress(OSError):  # the job has just removed it
                        yield entry.path, entry.stat(follow_symlinks=False)
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)


class Baseline:
    """A folder of the image, as it was when this was made."""

    def __init__(self, folder: str, skipped: Collection[str] = ()) -> None:
        self.folder = folder
        self._skipped = NOT_OF_THE_IMAGE.union(skipped)
        self.times = self._read_times()

    def _read_times(self) -> dict[str, int]:
        return {path: info.st_ctime_ns for path, info in walk(self.folder, self._skipped)}

    def compare(self) -> tuple[list[str], list[str]]:
        """Return the paths that are new or changed, and those that are gone."""
        now = self._read_times()
        changed = [path for path, time_ns in now.items() if self.times.get(path) != time_ns]
        return changed, [path for path in self.times if path not in now]


def open_workdir(workdir: str) -> Baseline:
    with suppress(OSError):  # Docker makes a missing one too
        os.makedirs(workdir)
    return Baseline(os.path.realpath(workdir), [f"/{name}" for name in SYSTEM_FOLDERS if workdir == "/"])


def move_workdir_changes(workdir: Baseline, work: Path) -> list[tuple[str, str]]:
    """Move new and changed files to the job's working directory. Returns the failures, with their causes."""
    taken = {path.name for path in work.glob("*")}
    failures = []
    for path in workdir.compare()[0]:
        if not (os.path.islink(path) or os.path.isfile(path)):
            continue
        first, *rest = Path(path).relative_to(workdir.folder).parts
        target = work.joinpath(f"{first}{CLASH_SUFFIX}" if first in taken else first, *rest)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, target, follow_symlinks=False)
            if path not in workdir.times:  # the image's own files stay, since a trial may follow
                os.unlink(path)
        except OSError as error:
            failures.append((path, str(error.strerror)))
    return failures
