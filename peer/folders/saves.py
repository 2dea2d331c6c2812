"""Telling a job's complete saves from the one that it is still writing. No I/O.

Programs do not say when a save ends, so the tracker is shown listings of the checkpoint folder, and reads the
files that changed as a sequence of writes. A save is a run of writes, and it ends when a file of the same
role is written again: `model.pt` a second time, or `checkpoint-10/` after `checkpoint-5/`. From each save
that has ended, the tracker learns which files belong together and which comes last. It can then tell that
the next save is complete as soon as its last file is closed.

A first save has nothing to be compared with. It is complete once its folder was renamed into place, a known
framework has written its last file, a later save has begun, or the job has long been quiet.

Logs are no part of any save. They are copied as they stand.
"""

from typing import Literal

from meshpeer.peer.folders.save_names import (
    SaveName,
    framework_verdict,
    holds_records,
    holds_weights,
    is_database,
    is_diagnostic,
    is_temporary,
    name_in_save,
    sure_step_folder_of,
)
from meshpeer.peer.folders.save_patterns import FOLLOWERS, Group, Pattern, Save
from meshpeer.peer.folders.selection import Stat, Stats

QUIET_S = 10  # after this long with no writes, a save of unknown shape counts as complete
LONG_QUIET_S = 120  # after this long, so does a save that seems to lack a file
LARGE_BYTES = 4096

Verdict = Literal["complete", "unknown", "incomplete"]
# How a job ended. The earlier in this list, the more its last save is trusted.
JobEnd = Literal["finished", "terminated", "failed", "killed", "cut_short"]


class SaveTracker:
    def __init__(self, restored: Stats, uploaded: Stats | None = None) -> None:
        """Begin with the files that the job started with. Only the `restored` ones keep their write times."""
        self.files: Stats = {}  # the saves' files, each as it was when last seen closed
        self.complete: Stats = {}  # the same, as of the last complete save
        self.logs: Stats = {}
        self.writing: list[bytes] = []  # open files that are not logs
        self.quiet_s = 0.0
        # These are named like a step's folder, but were seen to hold more than one save.
        self.run_folders: frozenset[bytes] = frozenset()
        self._interval_s: float | None = None  # between the last two saves
        self._seen: Stats = {}
        self._current: Save = {}
        self._newest = b""
        self._renamed = False
        self._patterns: dict[bytes, Pattern] = {}
        self._sizes: dict[bytes, int] = {}  # by role, in the last save that ended
        self._appended: set[bytes] = set()
        self._rewritten: set[bytes] = set()
        self._stays_open: set[bytes] = set()
        self._open_s: dict[bytes, float] = {}
        self._temporary: Stats = {}
        # This is set when a save ends within the listing that is being read. It holds the earlier state of
        # each file that has changed since that end.
        self._undo: dict[bytes, Stat | None] | None = None
        self.see(restored, 0)
        self._learn()
        for path, found in (uploaded or {}).items():
            if found.kind != "folder" and not (self.is_log(path) or is_temporary(path)):
                self.files.setdefault(path, found)
        self.complete = dict(self.files)

    @property
    def is_settled(self) -> bool:
        """Whether no save is under way."""
        return self.complete == self.files and not self._open_save_files()

    @property
    def saves_regularly(self) -> bool:
        """Whether one save has followed another, and the next is not long overdue."""
        return self._interval_s is not None and self.quiet_s < 3 * max(self._interval_s, QUIET_S)

    def may_be_complete(self, quiet_s: float) -> bool:
        """Whether the job has been quiet that long, and nothing shows that its save lacks a file."""
        return self.quiet_s >= quiet_s and self.verdict() != "incomplete" and not self._open_save_files()

    def is_log(self, path: bytes) -> bool:
        if self._name(path).step_folder:
            return False
        if is_diagnostic(path):
            return True
        if holds_weights(path) or path in self._rewritten:
            return False
        is_numbered = any(map(str.isdigit, path.rpartition(b"/")[2].decode("latin-1")))
        stays_open = path in self._stays_open and (is_database(path) or not is_numbered)
        return path in self._appended or stays_open or holds_records(path)

    def _name(self, path: bytes) -> SaveName:
        return name_in_save(path, self.run_folders)

    def see(self, stats: Stats, ran_s: float) -> None:
        """Take in a listing. The job has run for `ran_s` since the one before."""
        # If the job had already been quiet for as long as this gap between listings, no save was missed.
        self._read_listing(stats, ran_s, watched_closely=ran_s <= self.quiet_s)
        needed_s = {"complete": 0, "unknown": QUIET_S, "incomplete": LONG_QUIET_S}[self.verdict()]
        if self.files and self.quiet_s >= needed_s and not self._open_save_files():
            self.complete = dict(self.files)

    def end(self, stats: Stats, how: JobEnd) -> None:
        """Take in the listing after the job's end, when no file is open and nothing more will come."""
        self._read_listing(stats, 0, watched_closely=False)
        if how == "cut_short" or not self._current or self._open_save_files():
            return
        good_enough = ("complete",) if how == "killed" else ("complete", "unknown")
        looks_truncated = how != "finished" and self._has_shrunk(small_too=how != "terminated")
        if self.verdict() in good_enough and not looks_truncated:
            self.complete = dict(self.files)

    def verdict(self) -> Verdict:
        """Judge whether the current save is complete."""
        if not self._current or self._lacks_files():
            return "incomplete"
        if self._has_shrunk(small_too=False):
            return "unknown"
        if self._renamed or all(name in self._patterns for name in self._current):
            return "complete"
        paths = [path for group in self._current.values() for path in group.paths.values()]
        by_framework = framework_verdict(paths, self._newest)
        if by_framework is None:
            return "unknown"
        return "complete" if by_framework else "incomplete"

    def _open_save_files(self) -> list[bytes]:
        """Open files that may be part of the current save."""
        return [
            path for path in self.writing if path not in self._stays_open and not self._repeats_role(path)
        ]

    def _read_listing(self, stats: Stats, ran_s: float, *, watched_closely: bool) -> None:
        """Find what changed since the last listing, and apply it as a sequence of writes and removals."""
        before = self._seen
        was_writing = self.writing
        was_temporary = self._temporary
        self._find_run_folders(stats)
        closed = self._classify(stats)
        written = [
            path
            for path, found in closed.items()
            if path not in self.files or self.files[path].version != found.version
        ]
        gone = [path for path in self.files if path not in stats or path in self.logs]
        growing = any(path not in before or before[path] != stats[path] for path in self.writing)
        temporary_changed = self._temporary != was_temporary
        self._advance_timers(ran_s, is_active=bool(written or gone or growing or temporary_changed))
        self._apply_writes(written, stats, before, was_writing, watched_closely=watched_closely)
        for path in gone:
            self._remove(path, trusted=watched_closely)
        if self._undo is not None:
            self.complete = {path: found for path, found in (self.files | self._undo).items() if found}
            self._undo = None

    def _advance_timers(self, ran_s: float, *, is_active: bool) -> None:
        """Update how long the job has been quiet, and how long each file has been open."""
        self.quiet_s = 0 if is_active else self.quiet_s + ran_s
        self._open_s = {
            path: self._open_s[path] + ran_s if path in self._open_s else 0 for path in self.writing
        }
        self._stays_open.update(filter(self._is_kept_open, self.writing))

    def _apply_writes(
        self,
        written: list[bytes],
        stats: Stats,
        before: Stats,
        was_writing: list[bytes],
        *,
        watched_closely: bool,
    ) -> None:
        """Add the written files to the current save, oldest first. A repeated role begins a later save."""
        renamed_from = {found.inode: path for path, found in before.items() if path not in stats}
        for path in written:
            old_path = renamed_from.get(stats[path].inode)
            if old_path in self.files and self.files[old_path].version == stats[path].version:
                self._forget(old_path)
        # Nothing is learnt from a save of which we may have seen only the start.
        unseen_groups = any(self._name(path).group not in self._current for path in written)
        may_learn = watched_closely or not (before and unseen_groups)
        # Where two have the same time, the end of one save comes before the start of the next.
        for path in sorted(written, key=lambda path: (stats[path].mtime_ns, self._repeats_role(path))):
            if self._repeats_role(path):
                self._stays_open.update(set(was_writing) & set(self.writing))
                self._begin_later_save(path, stats[path], trusted=watched_closely, may_learn=may_learn)
            self._add(path, stats[path])
            old_folder = renamed_from.get(stats[path].inode, path).rpartition(b"/")[0]
            self._renamed = is_temporary(old_folder) and bool(self._name(path).step_folder)

    def _is_kept_open(self, path: bytes) -> bool:
        """Whether the job keeps a file open for good, as it does a database.

        A file of a save is different: it grows until it is closed.
        """
        if self.quiet_s >= LONG_QUIET_S:
            return True
        if is_database(path):
            return True
        is_idle = self.quiet_s >= QUIET_S and not (holds_weights(path) or self._name(path).step_folder)
        return self._open_s[path] >= LONG_QUIET_S and is_idle

    def _find_run_folders(self, stats: Stats) -> None:
        """Note the folders that hold a whole run, although they are named like a step.

        A folder such as `42` holds a run if the job keeps a log in it, or saves to it again.
        """
        changed: dict[bytes, bytes] = {}  # each changed file's folder, if it may be a step's or a run's
        for path, found in stats.items():
            if found.kind == "file" and self._seen.get(path) != found and not is_temporary(path):
                folder = self._name(path).step_folder
                if folder and not sure_step_folder_of(path):
                    changed[path] = folder
        if not changed:
            return
        saved_to = {self._name(path).step_folder for path in self.complete}
        run_folders = {
            folder
            for path, folder in changed.items()
            if path not in self.files or self.files[path].version != stats[path].version
            if folder in saved_to or path in self.files or (stats[path].writing and is_diagnostic(path))
        }
        if run_folders:
            self.run_folders |= run_folders
            paths = [path for group in self._current.values() for path in group.paths.values()]
            self._current = {}
            for path in sorted(paths, key=lambda path: self.files[path].mtime_ns):
                self._add(path, self.files[path])

    def _classify(self, stats: Stats) -> Stats:
        """Sort a listing into logs, temporary files and open files. Returns the other files."""
        before = self._seen
        self._seen = stats
        self.logs = {}
        self.writing = []
        self._temporary = {}
        closed: Stats = {}
        for path, found in stats.items():
            if found.kind == "folder":
                continue
            if path in self.files and self.files[path].version == found.version and not found.writing:
                closed[path] = found  # the common case, which needs no look at its name
                continue
            if path in before and before[path].version != found.version:
                self._note_change(path, before[path], found)
            if is_temporary(path):
                self._temporary[path] = found
            elif self.is_log(path):
                self.logs[path] = found
            elif found.writing:
                self.writing.append(path)
            else:
                closed[path] = found
        return closed

    def _note_change(self, path: bytes, before: Stat, now: Stat) -> None:
        grew = now.size > before.size and before.inode in (now.inode, 0)
        if now.adds_lines_to(before):
            self._appended.add(path)
        elif not grew and not (before.writing and now.size >= before.size):
            self._rewritten.add(path)

    def _repeats_role(self, path: bytes) -> bool:
        """Whether writing it would begin a later save."""
        name = self._name(path)
        group = self._current.get(name.group)
        if group is None:
            return False
        if name.step_folder:
            return name.step_folder != group.step_folder
        return name.role in group.paths

    def _begin_later_save(self, path: bytes, found: Stat, *, trusted: bool, may_learn: bool) -> None:
        name = self._name(path).group
        self._interval_s = (found.mtime_ns - self._current[name].mtime_ns) / 1e9
        # What should have followed this group, and has not come by now, is not part of every save.
        is_under_way = self._lacks_files(apart_from=name)
        if name in self._patterns and (is_under_way or not may_learn):
            self._patterns[name].drop_absent(name, self._current)
        if is_under_way:  # as when a file of progress is rewritten in the middle of a slow save
            del self._current[name]
            return
        if trusted and not self._has_shrunk(small_too=False):
            self._undo = {}
        if may_learn:
            self._learn()
        self._current = {}

    def _learn(self) -> None:
        """End the current save, and remember what it held."""
        last_groups = list(self._current)[-FOLLOWERS:]
        for name, group in self._current.items():
            self._patterns.setdefault(name, Pattern()).learn(name, self._current, last_groups)
            self._sizes.update((role, self.files[path].size) for role, path in group.paths.items())
        self._current = {}

    def _lacks_files(self, apart_from: bytes | None = None) -> bool:
        known = (name for name in self._current if name in self._patterns and name != apart_from)
        return not all(self._patterns[name].is_met(name, self._current) for name in known)

    def _has_shrunk(self, *, small_too: bool) -> bool:
        """Whether the newest file is so much smaller than before that its writer may have died."""
        if self._newest not in self.files:
            return False
        size = self.files[self._newest].size
        before = self._sizes.get(self._name(self._newest).role, 0)
        if before >= LARGE_BYTES:
            return size < 0.9 * before
        if small_too:
            return size < before / 2
        return size == 0 and before > 0

    def _add(self, path: bytes, found: Stat) -> None:
        name = self._name(path)
        group = self._current.pop(name.group, None) or Group(name.step_folder)
        group.paths[name.role] = path
        group.mtime_ns = found.mtime_ns
        self._current[name.group] = group
        self._record_undo(path)
        self.files[path] = found
        self._newest = path
        self._stays_open.discard(path)

    def _is_current(self, path: bytes) -> bool:
        name = self._name(path)
        return name.group in self._current and self._current[name.group].paths.get(name.role) == path

    def _remove(self, path: bytes, *, trusted: bool) -> None:
        """Handle a file that the job has removed.

        Removing a file of the latest save begins the next save. Removing an older file, or an empty marker,
        is only tidying.
        """
        if path in self.files and self._is_current(path) and self.files[path].size and path not in self.logs:
            if not self._lacks_files():
                if trusted:
                    self._undo = {}
                self._learn()
            self._current = {}
        self._forget(path)

    def _forget(self, path: bytes) -> None:
        if self._is_current(path):
            name = self._name(path)
            del self._current[name.group].paths[name.role]
            if not self._current[name.group].paths:
                del self._current[name.group]
        self._record_undo(path)
        self.files.pop(path, None)

    def _record_undo(self, path: bytes) -> None:
        if self._undo is not None:
            self._undo.setdefault(path, self.files.get(path))
