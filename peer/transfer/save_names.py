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
    rb"\.(pt|pth|ckpt|safetensors|bin|distcp|npz|pkl|pickle|msgpack|keras|tar|zip)$", re.IGNORECASE
)
_TEMPORARY = re.compile(
    rb"(^|/)(\.?tmp[-_]|\.tmp|tmp\w{8}(/|$))|[._-]tmp(-\d+)?(/|$)|(\.(temp|part|partial|incomplete|lock)|~)$"
)
_STEP_WORD = rb"(checkpoint|ckpt|chkpt|step|epoch|iter|iteration|save|snapshot)s?[-_=.]?\d"
_NAMES_A_STEP = re.compile(rb"^\d+$|" + _STEP_WORD, re.IGNORECASE)
# The first group is a number that tells the parts of one save apart. Other numbers tell saves apart.
_NUMBER = re.compile(
    rb"((?:rank|shard|part|node|worker|proc|gpu|layer|expert|rng_state|random_states|(?<![a-z])[dmpt]p)[-_=.]?"
    rb"\d+|\d+-of-\d+|__\d+_\d+\.distcp)|\d+",
    re.IGNORECASE,
)


def is_diagnostic(path: bytes) -> bool:
    """Whether it is a log for people, from which no program resumes."""
    return bool(_DIAGNOSTIC.search(path)) and not (holds_weights(path) or step_folder_of(path))


def holds_records(path: bytes) -> bool:
    """Whether it is of a kind that programs add lines to."""
    return bool(_RECORDS.search(path))


def holds_weights(path: bytes) -> bool:
    return bool(_WEIGHTS.search(path))


def is_temporary(path: bytes) -> bool:
    return bool(_TEMPORARY.search(path))


def step_folder_of(path: bytes) -> bytes:
    """The folder above a file that is named after one save, as `checkpoint-500` is. Empty if none is."""
    folders = path.split(b"/")[:-1]
    for depth, name in enumerate(folders, 1):
        if _NAMES_A_STEP.search(name):
            return b"/".join(folders[:depth])
    return b""


class SaveName(NamedTuple):
    role: bytes  # the same for this file in every save: `model_#.pt` for `model_3.pt`
    group: bytes  # the same for files that may be written in any order: shards, or all in a step's folder
    step_folder: bytes


def _without_step(name: bytes) -> bytes:
    return _NUMBER.sub(lambda number: number[1] or b"#", name)


@lru_cache(maxsize=4096)
def name_in_save(path: bytes) -> SaveName:
    if step_folder := step_folder_of(path):
        group = _without_step(step_folder) + b"/"
        return SaveName(group + path[len(step_folder) + 1 :], group, step_folder)
    names = path.split(b"/")
    numbered = [depth for depth, name in enumerate(names) if _without_step(name) != name]
    if numbered:
        depth = len(names) - 1 if _NAMES_A_STEP.search(names[-1]) else numbered[0]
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
    is_trainers = re.search(rb"(^|/)checkpoint-\d+$", step_folder_of(newest))  # Hugging Face's Trainer
    if is_trainers and names & {b"config.json", b"adapter_config.json", b"training_args.bin"}:
        return b"trainer_state.json" in names
    return True if re.search(rb"(epoch=\d+-step=\d+|last)(-v\d+)?\.ckpt$", newest) else None  # Lightning
