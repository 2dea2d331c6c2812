"""Which state of a checkpoint folder counts as a complete save, for the ways in which programs write one."""

from itertools import count, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshpeer.peer.folders.saves import LONG_QUIET_S, QUIET_S, SaveTracker
from meshpeer.peer.folders.selection import Stat

TRAINER = "config.json", "model.safetensors", "optimizer.pt", "rng_state.pth", "trainer_state.json"
SHAPES = {
    "one file": ["state"],
    "a pair in place": ["model.pt", "optimizer.pt"],
    "a numbered pair": ["model_{}.pt", "optim_{}.pt"],
    "in a dated folder": ["2027-01-02_10-00/model.pt", "2027-01-02_10-00/optimizer.pt"],
    "Trainer": [f"checkpoint-{{}}/{name}" for name in TRAINER],
    "shards": ["step-{}/__0_0.distcp", "step-{}/__1_0.distcp", "step-{}/.metadata"],
    "shards in place": ["ckpt/__0_0.distcp", "ckpt/__1_0.distcp", "ckpt/.metadata"],
    "ranks": ["rank0/state.pt", "rank1/state.pt"],
    "DeepSpeed": ["global_step{}/model_states.pt", "global_step{}/optim_states.pt", "latest"],
    "Trainer with DeepSpeed": [
        f"checkpoint-{{0}}/{name}"
        for name in ("config.json", "global_step{0}/states.pt", "trainer_state.json")
    ],
    "Trainer in a numbered run": [f"bert_epoch3/checkpoint-{{}}/{name}" for name in TRAINER],
    "a pair in a numbered run": ["42/model.pt", "42/optimizer.pt"],
    "a pair in a run called best": ["best_run/model.pt", "best_run/optimizer.pt"],
    "bare numbers": ["{}/model.pt", "{}/optimizer.pt"],
    "steps within an epoch": ["epoch_0/step_{}/model.pt", "epoch_0/step_{}/optimizer.pt"],
    "Lightning": ["lightning_logs/version_0/checkpoints/epoch=0-step={}.ckpt"],
}


class Folder:
    """A job's folder, which a tracker looks at every `poll_s`."""

    def __init__(self, poll_s=0.25, restored=None):
        self.stats, self.tracker = dict(restored or {}), SaveTracker(restored or {})
        self.now_s, self.poll_s, self.inodes, self.ticks = 1000.0, poll_s, count(1), count()
        self.looked_s, self.accepted = self.now_s, []

    def wait(self, seconds):
        until_s = self.now_s + seconds
        while self.looked_s + self.poll_s <= until_s:
            self.looked_s += self.poll_s
            self.tracker.see(dict(self.stats), self.poll_s)
            self.accepted.append(self.complete)
        self.now_s = until_s

    def put(self, name, step, size=5000, writing=False, line=b""):
        inode = self.stats[name.encode()].inode if name.encode() in self.stats else next(self.inodes)
        mtime_ns = int(self.now_s * 1e9) + next(self.ticks)
        self.stats[name.encode()] = Stat("file", size, mtime_ns, inode, step, b"", writing, line)

    def write(self, name, step, takes_s=0.0):
        self.put(name, -1, 10, writing=True)
        self.wait(takes_s)
        self.put(name, step)

    def save(self, names, step, gap_s=0.0, takes_s=0.0):
        for number, name in enumerate(names):
            self.wait(gap_s if number else 0)
            self.write(name.format(step), step, takes_s)

    @property
    def complete(self):
        """The step that each file holds, which the tests keep in its mode."""
        return {path.decode(): found.mode for path, found in self.tracker.complete.items()}


def whole_step(state, names):
    """The latest step of a state, which must have all of its files."""
    step = max(state.values(), default=0)
    assert not step or [state.get(name.format(step)) for name in names] == [step] * len(names), state
    assert -1 not in state.values()
    return step


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from(list(SHAPES)),
    gap_s=st.sampled_from([0, 0.001, 0.6, 3, 5]),
    takes_s=st.sampled_from([0, 0.3, 12]),
    between_s=st.floats(1, 40),
    poll_s=st.sampled_from([0.1, 0.25, 0.5]),
)
def test_no_torn_save_is_accepted_and_the_last_whole_one_is(shape, gap_s, takes_s, between_s, poll_s):
    folder, names = Folder(poll_s), SHAPES[shape]
    for step in range(1, 6):
        folder.put("train.log", 0, size=step, writing=True)
        folder.save(names, step, gap_s, takes_s)
        folder.wait(between_s)
        assert whole_step(folder.complete, names) >= step - (step == 1)
    for state in folder.accepted:
        whole_step(state, names)


@pytest.mark.parametrize("shape", [shape for shape, names in SHAPES.items() if len(names) > 1])
def test_a_save_is_kept_though_the_next_begins_at_once(shape):
    folder, names = Folder(), SHAPES[shape]
    for step in range(1, 6):
        folder.save(names, step, gap_s=3)
    assert {whole_step(state, names) for state in folder.accepted} >= {2, 3}


def test_once_its_shape_is_known_a_save_may_pause_for_long():
    folder, names = Folder(), SHAPES["a pair in place"]
    folder.save(names, 1, gap_s=1)
    folder.wait(5)
    folder.save(names, 2, gap_s=LONG_QUIET_S - 1)
    assert {whole_step(state, names) for state in folder.accepted} == {0, 1}


@pytest.mark.parametrize("shape", ["Trainer", "shards"])
def test_a_frameworks_first_save_is_judged_by_its_last_file(shape):
    folder, names = Folder(), SHAPES[shape]
    folder.save(names, 1, gap_s=3 * QUIET_S)
    assert not any(folder.accepted)
    folder.wait(0.25)
    assert whole_step(folder.complete, names) == 1


def test_a_folder_that_is_renamed_into_place_is_complete():
    folder = Folder()
    folder.save(["tmp-step-1/a", "tmp-step-1/b"], 1, gap_s=2 * QUIET_S)
    folder.wait(1)
    assert not any(folder.accepted)
    folder.stats = {path.removeprefix(b"tmp-"): found for path, found in folder.stats.items()}
    folder.wait(0.25)
    assert folder.complete == {"step-1/a": 1, "step-1/b": 1}


def test_files_that_come_once_or_sometimes_hold_nothing_up():
    folder = Folder()
    folder.write("config.yaml", 0)
    for step in range(1, 8):
        folder.save(["last.pt", "best.pt"] if step in (1, 2, 5) else ["last.pt"], step, gap_s=1)
        folder.wait(3)
        assert step == 1 or folder.complete["last.pt"] == step


def test_a_file_of_progress_in_the_middle_of_a_slow_save_does_not_end_it():
    folder, names = Folder(), SHAPES["a pair in place"]
    for step in range(1, 6):
        folder.write("model.pt", step)
        for _ in range(3 * (step > 1)):
            folder.wait(1)
            folder.write("progress", 0)
        folder.wait(1)
        folder.write("optimizer.pt", step)
        folder.wait(2)
    assert max(whole_step(state, names) for state in folder.accepted) >= 4


@pytest.mark.parametrize(
    "name", ["train.log", "runs/Jan02/events.out.tfevents.1", "metrics.csv", "history", "study.db"]
)
def test_a_file_that_stays_open_holds_up_no_save(name):
    folder = Folder()
    for step in range(1, 4):
        folder.put(name, 0, size=100 * step, writing=True, line=b"" if name.endswith("db") else b"step 1")
        folder.write("model.pt", step)
        folder.wait(2)
    assert (folder.complete, list(folder.tracker.logs)) == ({"model.pt": 3}, [name.encode()])


@pytest.mark.parametrize("run", ["42", "20270102", "bert_epochs3"])
def test_a_log_in_a_numbered_run_folder_holds_up_no_save(run):
    folder, names = Folder(), [f"{run}/{name}" for name in SHAPES["Trainer"]]
    folder.put(f"{run}/runs/events.out.tfevents.1", 0, writing=True)
    folder.save(names, 1, gap_s=1)
    folder.wait(1)
    assert whole_step(folder.complete, names) == 1


@pytest.mark.parametrize("odd_one", [0, 3])
def test_one_save_of_the_weights_alone_leaves_later_saves_whole(odd_one):
    folder, names = Folder(), SHAPES["a pair in place"]
    for step in range(7):
        folder.save(names[:1] if step == odd_one else names, step + 1, gap_s=3)
        folder.wait(30)
    pairs = {(state["model.pt"], state["optimizer.pt"]) for state in folder.accepted if len(state) == 2}
    assert {pair for pair in pairs if pair[0] != pair[1]} <= {(odd_one + 1, odd_one)}
    assert (7, 7) in pairs


def test_parts_that_are_named_by_their_hash_are_not_expected_again():
    folder = Folder()
    for step in (1, 2):
        folder.save(["{}/_METADATA", f"{{}}/d/{'abc'[step] * 32}", "{}/manifest.ocdbt"], step)
        folder.wait(2 * QUIET_S)
        assert max(folder.complete.values()) == step


@pytest.mark.parametrize(("name", "every_s"), [("study.db", 1), ("state", 60)])
def test_a_file_that_is_never_closed_is_copied_as_a_log(name, every_s):
    folder = Folder()
    for number in range(4):
        folder.put(name, 0, size=4096 * number, writing=True)
        folder.wait(every_s)
    assert list(folder.tracker.logs) == [name.encode()]


@pytest.mark.parametrize("name", ["weights.03.h5", "logs/ckpt-5.data-00000-of-00001", "shard_3", "model.pt"])
def test_weights_that_take_long_to_write_are_never_taken_for_a_log(name):
    folder = Folder()
    for second in range(2 * LONG_QUIET_S):
        folder.put(name, -1, size=1000 * second, writing=True)
        folder.write("progress.json", second)
        folder.wait(1)
    assert name.encode() not in folder.tracker.logs | folder.tracker.complete


def test_the_save_before_stays_while_the_job_clears_the_way_for_the_next():
    folder = Folder()
    folder.write("model.pt", 1)
    folder.write("optimizer.pt", 1)
    folder.wait(2 * LONG_QUIET_S)
    del folder.stats[b"model.pt"]
    folder.wait(3 * QUIET_S)
    assert folder.complete == {"model.pt": 1, "optimizer.pt": 1}


def test_older_saves_that_the_job_deletes_are_dropped():
    folder, names = Folder(), SHAPES["Trainer"]
    for step in (1, 2):
        folder.save(names, step)
        folder.wait(1)
    folder.stats = {path: found for path, found in folder.stats.items() if found.mode == 2}
    folder.wait(1)
    assert set(folder.complete.values()) == {2}


def test_a_first_save_too_quick_to_show_its_order_still_shows_its_files():
    folder, names = Folder(), SHAPES["a pair in place"]
    folder.ticks = repeat(0)
    folder.save(names, 1)
    folder.wait(5)
    folder.save(names, 2, gap_s=3)
    folder.wait(1)
    assert {whole_step(state, names) for state in folder.accepted} == {0, 1, 2}


def test_the_order_of_an_upload_is_not_taken_for_that_of_a_save():
    folder, names = Folder(), SHAPES["a pair in place"]
    folder.save(names[::-1], 1)
    folder.tracker = SaveTracker({}, uploaded=dict(folder.stats))
    for step in (2, 3):
        folder.wait(2)
        folder.save(names, step, gap_s=3)
    folder.wait(1)
    assert {whole_step(state, names) for state in folder.accepted} == {1, 2, 3}


def test_a_restored_checkpoint_shows_the_shape_of_the_first_save():
    before, names = Folder(), SHAPES["a pair in place"]
    before.save(names, 1, gap_s=1)
    folder = Folder(restored=before.stats)
    folder.now_s = folder.looked_s = 2000
    folder.save(names, 2, gap_s=3 * QUIET_S)
    folder.wait(0.25)
    assert {whole_step(state, names) for state in folder.accepted} == {1, 2}


@pytest.mark.parametrize(
    ("written", "how", "step"),
    [
        ({"model.pt": 5000, "optimizer.pt": 5000}, "terminated", 2),
        ({"model.pt": 5000, "optimizer.pt": 5000}, "failed", 2),
        ({"model.pt": 5000, "optimizer.pt": 5000}, "cut_short", 1),
        ({"model.pt": 5000, "optimizer.pt": 900}, "terminated", 1),
        ({"model.pt": 5000}, "terminated", 1),
        ({"model.pt": 5000}, "failed", 1),
        ({"model.pt": 5000}, "finished", 1),
    ],
)
def test_the_last_save_of_a_job_that_has_ended_counts_if_it_is_whole(written, how, step):
    folder, names = Folder(), SHAPES["a pair in place"]
    folder.save(names, 1, gap_s=1)
    folder.wait(2 * QUIET_S)
    for name, size in written.items():
        folder.put(name, 2, size)
    folder.tracker.end(folder.stats, how)
    assert whole_step(folder.complete, names) == step
