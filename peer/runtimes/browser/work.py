"""Loading a task's files, and comparing and saving its results. All of these functions block."""

import io
import json
import math
import os
import re
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshpeer.peer.runtimes.browser.memory import Blob, Memory
from meshpeer.peer.transfer.confine import Confined
from meshpeer.protocol import browser_tasks as limits
from meshpeer.protocol.browser_tasks import Order
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.text import format_bytes, printable

Arrays = dict[str, NDArray[Any]]

TYPES = "float32", "float16", "int64", "int32", "uint32", "int8", "uint8", "bool"
# GPUs round differently, so results may differ by this share of an output's largest value.
TOLERANCE = 1e-3
HALF_TOLERANCE = 2e-2  # for float16
LABELS_BYTES = 4 * 2**20
PICTURE_BYTES = 20 * 10**6
ROWS_PRINTED = 1000


class Work(NamedTuple):
    message: dict[str, Any]
    blobs: list[Blob]  # the program first


def _read(root: Path, name: str, most: int) -> bytes:
    try:
        with closing(Confined(root)) as folder, folder.read(os.fsencode(os.path.normpath(name))) as file:
            if os.fstat(file.fileno()).st_size > most:
                raise InputError(f"{name!r:.80} is over the limit: there is room for {format_bytes(most)}.")
            return file.readall()
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {name!r:.80}: {getattr(error, 'strerror', error)}. Is it in --dir?"
        ) from None


def _array(name: str, data: bytes) -> NDArray[Any]:
    """Parse a .npy file. We read its header ourselves, so that a false shape allocates no memory."""
    try:
        file = io.BytesIO(data)
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
        flat = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        array = flat.reshape(shape, order="F" if fortran else "C")
    except Exception:  # NumPy raises several kinds of error for a bad header
        raise InputError(f"{name!r:.80} is not an array as numpy.save writes it.") from None
    if dtype.name not in TYPES:
        raise InputError(f"{name!r:.80} holds {dtype.name}. Save it as one of {', '.join(TYPES)}.")
    return array.astype(dtype.newbyteorder("<"), order="C", copy=False)


def load_program(order: Order, root: Path, memory: Memory) -> Blob:
    most = limits.KERNEL_BYTES if order.kind == "wgsl" else limits.MODEL_BYTES
    return memory.blob(_read(root, order.program, most))


def load(order: Order, root: Path, program: Blob, memory: Memory) -> Work:
    blobs = [program]
    inputs = []
    room = limits.BUFFER_BYTES
    for name, path in order.inputs:
        data = _read(root, path, room)
        described = {}
        room -= len(data)
        if order.kind == "onnx" or path.lower().endswith(".npy"):
            array = _array(path, data)
            data = array.tobytes()
            described = {"name": name, "type": array.dtype.name, "shape": array.shape}
        blobs.append(memory.blob(data))
        inputs.append({"blob": blobs[-1].name, **described})
    outputs = [each._asdict() for each in order.outputs]
    message = {"type": order.kind, "program": program.name, "inputs": inputs, "outputs": outputs}
    return Work(message | {"groups": order.groups, "entry": order.entry}, blobs)


def agree(one: Arrays, other: Arrays) -> bool:
    def close(a: NDArray[Any], b: NDArray[Any]) -> bool:
        if (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype.kind != "f":
            return a.dtype == b.dtype and np.array_equal(a, b)
        scale = min(float(np.abs(each[np.isfinite(each)]).max(initial=0)) for each in (a, b))
        tolerance = HALF_TOLERANCE if a.itemsize == 2 else TOLERANCE
        return np.allclose(a, b, rtol=0, atol=scale * tolerance, equal_nan=True)

    return one.keys() == other.keys() and all(close(one[name], other[name]) for name in one)


def save(order: Order, arrays: Arrays, folder: Path) -> str:
    """Write a task's results to its output folder, and return the text to print."""
    output = folder / "output"
    lines = []
    metrics = dict[str, object]()
    used = set[str]()
    for number, (name, array) in enumerate(arrays.items()):
        file = re.sub(r"\W", "_", name, flags=re.ASCII) or "output"
        if file in used:
            file = f"{file}-{number}"
        used.add(file)
        np.save(output / f"{file}.npy", array)
        lines.append(f"{file}.npy {array.dtype} {list(array.shape)}")
    if order.picture:
        metrics["picture"] = name = f"picture{Path(order.picture).suffix.lower()}"
        (output / name).write_bytes(_read(folder / "work", order.picture, PICTURE_BYTES))
    if order.labels:
        text = _read(folder / "work", order.labels, LABELS_BYTES).decode("utf-8-sig", "replace")
        labels = text.strip().splitlines()
        best = _best(next(iter(arrays.values())), labels)
        lines = [printable(f"{label} {probability:.3f}") for label, probability in best]
        metrics |= {"label": best[0][0], "probability": best[0][1]}
    if metrics:
        (output / "metrics.json").write_text(json.dumps(metrics))
    return "".join(f"{line}\n" for line in lines)


def _best(scores: NDArray[Any], labels: list[str]) -> list[tuple[str, float]]:
    """Return the best label for each row of scores, with its softmax probability."""
    if not scores.size or scores.shape[-1:] != (len(labels),):
        raise InputError(
            f"There are {len(labels)} labels, and the model's first output is {list(scores.shape)}."
        )
    rows = np.nan_to_num(scores.reshape(-1, len(labels))[:ROWS_PRINTED].astype(np.float64))
    return [(labels[row.argmax()].strip(), float(1 / np.exp(row - row.max()).sum())) for row in rows]
