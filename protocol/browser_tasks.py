"""Parses the two commands that a job on `webgpu` can run. The buyer and the host both use this parser."""

import argparse
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError

KINDS = "wgsl", "onnx"
TYPES = {"f32": "float32", "i32": "int32", "u32": "uint32"}
KERNEL_BYTES = 256 * limits.KIB
MODEL_BYTES = 256 * limits.MIB
BUFFER_BYTES = 64 * limits.MIB
TASK_S = 60
WORDS = 100
# Every WebGPU device allows this many buffers, and this many workgroups in each dimension.
BUFFERS = 8
GROUPS = 65_535


class OutputBuffer(NamedTuple):
    name: str
    type: str
    length: int


class Order(NamedTuple):
    """A `wgsl` or `onnx` command, parsed."""

    kind: str
    program: str
    inputs: list[tuple[str | None, str]]  # each file, with the model's name for it
    outputs: list[OutputBuffer]
    groups: list[int]
    entry: str
    labels: str | None
    picture: str | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().removeprefix("usage: ").split())
        raise InputError(f"In `{self.prog}`, {message}. Write: {usage}")


def _parse_output(text: str) -> OutputBuffer:
    found = re.fullmatch(r"(\w{1,60}):([fiu]32):([1-9]\d{0,8})", text, re.ASCII)
    if not found:
        raise argparse.ArgumentTypeError("an output is like sum:f32:1024, with f32, i32 or u32")
    return OutputBuffer(found[1], TYPES[found[2]], int(found[3]))


def _parse_groups(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,4}([,x][1-9]\d{0,4}){0,2}", text, re.ASCII):
        raise argparse.ArgumentTypeError("it is like 64, or 8,8")
    return [int(each) for each in re.split("[,x]", text)]


def _parse_input(kind: str, text: str) -> tuple[str | None, str]:
    """Return an input's name and its file. Only `onnx` takes a name, as in NAME=FILE."""
    if kind != "onnx":
        return None, text
    name, _, path = text.rpartition("=")
    return name or None, path


def _parsers() -> dict[str, _Parser]:
    wgsl, onnx = (_Parser(kind, add_help=False, allow_abbrev=False) for kind in KINDS)
    wgsl.add_argument("program", metavar="KERNEL.wgsl")
    wgsl.add_argument("--groups", type=_parse_groups, required=True, metavar="X[,Y[,Z]]")
    wgsl.add_argument("--in", dest="inputs", action="append", default=[], metavar="FILE")
    wgsl.add_argument(
        "--out", dest="outputs", type=_parse_output, action="append", required=True, metavar="NAME:TYPE:COUNT"
    )
    wgsl.add_argument("--entry", default="main", metavar="NAME")
    wgsl.set_defaults(labels=None, picture=None)
    onnx.add_argument("program", metavar="MODEL.onnx")
    onnx.add_argument("inputs", nargs="+", metavar="[NAME=]INPUT.npy")
    onnx.add_argument("--labels", metavar="FILE")
    onnx.add_argument("--picture", metavar="FILE")
    onnx.set_defaults(outputs=[], groups=[], entry="")
    return {"wgsl": wgsl, "onnx": onnx}


_PARSERS = _parsers()


def require_kind(command: Sequence[str]) -> None:
    if command[0] not in KINDS:
        raise InputError(f"A browser runs `wgsl` or `onnx`, not {command[0]!r:.40}.")


def read_order(command: Sequence[str]) -> Order:
    require_kind(command)
    if len(command) > WORDS:  # argparse takes quadratic time in the number of words.
        raise InputError(f"A browser's task can have {WORDS} words at most.")
    given = vars(_PARSERS[command[0]].parse_args(command[1:]))
    inputs = [_parse_input(command[0], text) for text in given.pop("inputs")]
    order = Order(command[0], inputs=inputs, **given)
    if order.kind == "wgsl" and len(order.inputs) + len(order.outputs) > BUFFERS:
        raise InputError(f"A kernel can have {BUFFERS} buffers at most.")
    output_bytes = 4 * sum(each.length for each in order.outputs)
    if max(order.groups, default=0) > GROUPS or output_bytes > BUFFER_BYTES:
        raise InputError(f"A kernel can have {GROUPS:,} groups each way, and 64 MiB of output, at most.")
    if len({each.name for each in order.outputs}) < len(order.outputs):
        raise InputError("Two outputs have the same name.")
    return order
