"""What the name of a file in a checkpoint folder says about it."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

_DIAGNOSTIC = re.compile(
    rb"(^|/)(logs?|wandb|mlruns|tensorboard)/|tfevents|\.(log|out|err)(\.\d+)?$"
    rb"|(^|[/_.-])(logs?|stdout|stderr)([_.-]\d+)?(\.txt)?$",
    re.IGNORECASE,
)
_RECORDS = re.compile(rb"\.(csv|tsv|jsonl|ndjson)$", re.IGNORECASE)
_WEIGHTS = re.compile(
    rb"\.(pt|pth|ckpt|safetensors|bin|distcp|np[yz]|pkl|pickle|joblib|msgpack|keras|h5|hdf5|gguf|onnx|tar|zip"
    rb"|index|data-\d+-of-\d+)$",
    re.IGNORECASE,
)
_DATABASE = re.compile(rb"\.(db|sqlite3?|duckdb)([.-](wal|shm|journal))?$", re.IGNORECASE)
_TEMPORARY = re.compile(
    rb"(^|/)(\.?tmp[-_]|\.tmp|tmp\w{8}(/|$))|[._-]tmp(-\d+)?(/|$)|(\.(temp|part|partial|incomplete|lock)|~)$"
)
_STEP_WORD = rb"(?:checkpoint|ckpt|chkpt|step|epoch|iter|iteration|save|snapshot)"
_IS_A_STEP = re.compile(rb"((global_?)?%b[-_=.]?\d+[-_.]?)+(ckpt)?" % _STEP_WORD, re.IGNORECASE)
# Names such as `500` and `bert-epoch3` are ambiguous: each may name a step, or a whole run.
_MAY_NAME_A_STEP = re.compile(rb"^\d+$|%bs?[-_=.]?\d" % _STEP_WORD, re.IGNORECASE)
_HASH = re.compile(rb"[0-9a-f]{16,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The first group is a number that tells the parts of one save apart. Other numbers tell saves apart.
_NUMBER = re.compile(
    rb"((?:rank|shard|part|node|worker|proc|gpu|layer|expert|rng_state|random_states|(?<![a-z])[dmpt]p)[-_=.]?"
    rb"\d+|\d+-of-\d+|__\d+_\d+\.distcp)|\d+",
    re.IGNORECASE,
)


def is_diagnostic(path: bytes) -> bool:
    """Whether it is a log for people, from which no program resumes."""
    return bool(_DIAGNOSTIC.search(path)) and not (holds_weights(path) or sure_step_folder_of(path))


def holds_records(path: bytes) -> bool:
    """Whether it is of a kind that programs add lines to."""
    return bool(_RECORDS.search(path))


def holds_weights(path: bytes) -> bool:
    return bool(_WEIGHTS.search(path))


def is_database(path: bytes) -> bool:
    return bool(_DATABASE.search(path))


def is_named_by_hash(path: bytes) -> bool:
    """Whether it has a name that no other save will use, as the parts of an orbax save have."""
    return bool(_HASH.search(path))


def is_temporary(path: bytes) -> bool:
    return bool(_TEMPORARY.search(path))


def sure_step_folder_of(path: bytes) -> bytes:
    """Find the folder above a file whose name can only be that of one save, such as `checkpoint-500`.

    The result is empty if there is none.
    """
    folders = path.split(b"/")[:-1]
    numbers = {
        depth: int(re.findall(rb"\d+", name)[-1])
        for depth, name in enumerate(folders, 1)
        if _IS_A_STEP.fullmatch(name)
    }
    if not numbers:
        return b""
    # `epoch_1/step_50` is one of an epoch's saves, but `checkpoint-50/global_step50` is a part of one save.
    innermost = numbers[max(numbers)]
    outermost_depth = min(depth for depth, number in numbers.items() if number == innermost)
    return b"/".join(folders[:outermost_depth])


def step_folder_of(path: bytes, run_folders: Collection[bytes] = ()) -> bytes:
    """Find the folder above a file that seems to hold one save. The `run_folders` hold more than one."""
    if sure := sure_step_folder_of(path):
        return sure
    *folders, name = path.split(b"/")
    if not name.isdigit() and _MAY_NAME_A_STEP.search(name):
        return b""
    for depth, folder in enumerate(folders, 1):
        if _MAY_NAME_A_STEP.search(folder) and b"/".join(folders[:depth]) not in run_folders:
            return b"/".join(folders[:depth])
    return b""


class SaveName(NamedTuple):
    role: bytes  # the same for this file in every save: `model_#.pt` for `model_3.pt`
    group: bytes  # the same for files that may be written in any order: shards, or all in a step's folder
    step_folder: bytes


def _without_step(name: bytes) -> bytes:
    """Replace each number that tells saves apart with `#`. Numbers of ranks and shards stay."""
    return _NUMBER.sub(lambda number: number[1] or b"#", name)


@lru_cache(maxsize=4096)
def name_in_save(path: bytes, run_folders: frozenset[bytes] = frozenset()) -> SaveName:
    if step_folder := step_folder_of(path, run_folders):
        group = _without_step(step_folder) + b"/"
        inner = path[len(step_folder) + 1 :].split(b"/")
        inner = [_without_step(name) if _IS_A_STEP.fullmatch(name) else name for name in inner]
        return SaveName(group + b"/".join(inner), group, step_folder)
    names = path.split(b"/")
    numbered = [depth for depth, name in enumerate(names) if _without_step(name) != name]
    numbered = [depth for depth in numbered if b"/".join(names[: depth + 1]) not in run_folders]
    if numbered:
        depth = len(names) - 1 if _MAY_NAME_A_STEP.search(names[-1]) else numbered[0]
        names[depth] = _without_step(names[depth])
    return SaveName(b"/".join(names), re.sub(rb"\d+", b"#", path), b"")


def framework_verdict(paths: Collection[bytes], newest: bytes) -> bool | None:
    """Whether a known framework's save has the file that it writes last. None for any other save."""
    names = {path.rpartition(b"/")[2] for path in paths}
    if any(name.endswith(b".distcp") for name in names):  # torch.distributed.checkpoint
        if not any(name.endswith(b".metadata") for name in names):
            return False
        if newest.endswith(b".metadata"):
            return True
    in_trainer_folder = re.search(rb"(^|/)checkpoint-\d+$", step_folder_of(newest))  # Hugging Face's Trainer
    if in_trainer_folder and names & {b"config.json", b"adapter_config.json", b"training_args.bin"}:
        return b"trainer_state.json" in names
    if re.search(rb"(epoch=\d+-step=\d+|last)(-v\d+)?\.ckpt$", newest):  # Lightning
        return True
    return None
