"""What a job's next save is expected to hold, from its last few. No I/O."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from meshpeer.peer.folders.save_names import is_named_by_hash

FOLLOWERS = 8  # only a save's last few groups are remembered, since they tell as much as all of them


@dataclass
class Group:
    """The files of one save that may be written in any order."""

    step_folder: bytes
    paths: dict[bytes, bytes] = field(default_factory=dict)  # by role
    mtime_ns: int = 0


Save = dict[bytes, Group]  # by name, in the order of their last writes


class Expected:
    """The names that recent saves had. A name seen twice in a row is still expected after one absence."""

    def __init__(self) -> None:
        self._scores: dict[bytes, int] = {}

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._scores)

    def observe(self, present: Collection[bytes]) -> None:
        absent = {name: score - 1 for name, score in self._scores.items() if score > 1}
        self._scores = absent | {name: min(self._scores.get(name, 0) + 1, 2) for name in present}

    def drop_absent(self, present: Collection[bytes]) -> None:
        """Lower the score of each absent name, and add no new name.

        This is for a save of which only a part may have been seen.
        """
        self._scores = {
            name: score if name in present else score - 1
            for name, score in self._scores.items()
            if name in present or score > 1
        }


@dataclass
class Pattern:
    """What came with a group in earlier saves."""

    roles: Expected = field(default_factory=Expected)
    followers: Expected = field(default_factory=Expected)  # the groups that were written after it
    peers: Expected = field(default_factory=Expected)  # those written at the same time, in an unknown order

    def learn(self, name: bytes, save: Save, last_groups: list[bytes]) -> None:
        group = save[name]
        # A copy of the best model so far is written only sometimes.
        regular = [each for each in last_groups if each.lower().count(b"best") <= name.lower().count(b"best")]
        self.roles.observe([role for role in group.paths if not is_named_by_hash(role)])
        self.followers.observe([each for each in regular if save[each].mtime_ns > group.mtime_ns])
        self.peers.observe([each for each in regular if save[each].mtime_ns == group.mtime_ns])

    def drop_absent(self, name: bytes, save: Save) -> None:
        self.roles.drop_absent(save[name].paths)
        self.followers.drop_absent(save)
        self.peers.drop_absent(save)

    def is_met(self, name: bytes, save: Save) -> bool:
        """Whether the save has all that came with this group before, in the same order."""
        group = save[name]
        return (
            all(role in group.paths for role in self.roles)
            and all(peer in save for peer in self.peers)
            and all(each in save and save[each].mtime_ns >= group.mtime_ns for each in self.followers)
        )
