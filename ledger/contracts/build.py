"""Compile the contracts (`make contracts`). The results are committed, so users need no compiler."""

import json
import re
from pathlib import Path
from typing import Any

from vyper.cli.vyper_compile import compile_files

from meshpeer.ledger.contracts import NAMES

HERE = Path(__file__).resolve().parent


def compile_contract(name: str) -> dict[str, Any]:
    source = HERE / f"{name}.vy"
    (output,) = compile_files([str(source)], ["abi", "bytecode_runtime"], paths=[str(HERE)]).values()
    return {"abi": output["abi"] + _errors(source.read_text()), "code": output["bytecode_runtime"]}


def _errors(source: str) -> list[dict[str, Any]]:
    """List the ABI entries of the errors that the source raises by `_fail`. Vyper cannot declare errors."""
    names = set(re.findall(r'self\._fail\("(\w+)\(\)"\)', source))
    return [{"type": "error", "name": name, "inputs": []} for name in sorted(names)]


if __name__ == "__main__":
    for contract in NAMES:
        (HERE / f"{contract}.json").write_text(json.dumps(compile_contract(contract)) + "\n")
