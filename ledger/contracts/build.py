"""Compile the contracts (`make contracts`). The results are committed, so users need no compiler."""

import json
from pathlib import Path
from typing import Any

from vyper.cli.vyper_compile import compile_files

from meshpeer.ledger.contracts import NAMES

HERE = Path(__file__).resolve().parent


def compile_contract(name: str) -> dict[str, Any]:
    source = str(HERE / f"{name}.vy")
    (output,) = compile_files([source], ["abi", "bytecode_runtime"], paths=[str(HERE)]).values()
    return {"abi": output["abi"], "code": output["bytecode_runtime"]}


if __name__ == "__main__":
    for contract in NAMES:
        (HERE / f"{contract}.json").write_text(json.dumps(compile_contract(contract)) + "\n")
