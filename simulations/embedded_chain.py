"""A real EVM (py-evm) behind the part of Ethereum's JSON-RPC that we use. It lives in memory.

Run as: python -m meshpeer.simulations.embedded_chain PORT
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from eth import constants
from eth.chains.base import MiningChain
from eth.db.atomic import AtomicDB
from eth.vm.forks.cancun import CancunVM
from eth.vm.spoof import SpoofTransaction

CHAIN_ID = 31337
GAS_LIMIT = 30_000_000
TIP_WEI = 10**9
MOST_BRACKETS = 500  # in one request
NAMESPACES = ("eth", "net", "web3", "evm", "anvil")
REASON_OFFSET = 68  # in an Error(string), the text follows a selector, an offset and a length

Json = dict[str, Any]


class Reverted(Exception):
    """A call failed in the EVM. The one argument is its output."""


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("0x"))


def _hex(value: object) -> object:
    """Convert the numbers and bytes in a value to hex, as JSON-RPC spells them."""
    match value:
        case bool() | str() | None:
            return value
        case int():
            return hex(value)
        case bytes():
            return "0x" + value.hex()
        case dict():
            return {key: _hex(inner) for key, inner in value.items()}
    return [_hex(inner) for inner in value]  # type: ignore[attr-defined]


def _log_fields(index: int, log: Any) -> Json:
    topics = [topic.to_bytes(32) for topic in log.topics]
    return {"logIndex": index, "address": log.address, "data": log.data, "topics": topics}


class EmbeddedChain:
    """A chain that mines each transaction at once, in a block of its own. Methods have JSON-RPC's names."""

    def __init__(self) -> None:
        kind: Any = MiningChain.configure("Devnet", vm_configuration=((0, CancunVM),), chain_id=CHAIN_ID)
        genesis = {
            "difficulty": 0,
            "nonce": constants.POST_MERGE_NONCE,
            "gas_limit": GAS_LIMIT,
            "timestamp": int(time.time()),
            "extra_data": os.urandom(16),  # so that each start is a chain of its own
        }
        self._chain = kind.from_genesis(AtomicDB(), genesis, {})
        self._receipts: dict[bytes, Json] = {}
        self._ahead_s = 0

    def _set_next_time(self) -> None:
        """Set the next block's time. It must be later than its parent's, so a busy chain runs ahead."""
        timestamp = max(int(time.time()) + self._ahead_s, self._chain.get_canonical_head().timestamp + 1)
        self._chain.header = self._chain.header.copy(timestamp=timestamp, gas_limit=GAS_LIMIT)

    def _header(self, block: str) -> Any:
        if block == "earliest":
            return self._chain.get_canonical_block_header_by_number(0)
        if block.startswith("0x"):
            return self._chain.get_canonical_block_header_by_number(int(block, 16))
        return self._chain.get_canonical_head()

    def _state(self, block: str) -> Any:
        return self._chain.get_vm(self._header(block)).state

    def _simulate(self, call: Json, block: str) -> tuple[bytes, int]:
        """Run a call without keeping its effects. Return its output, and the gas that it used."""
        self._set_next_time()
        header = self._header(block) if block.startswith("0x") else self._chain.header
        vm = self._chain.get_vm(header.copy(base_fee_per_gas=0))
        sender = _bytes(call.get("from", "00" * 20))
        transaction = vm.create_unsigned_transaction(
            nonce=vm.state.get_nonce(sender),
            gas_price=0,
            gas=GAS_LIMIT,
            to=_bytes(call.get("to") or ""),
            value=int(call.get("value", "0"), 16),
            data=_bytes(call.get("data") or call.get("input") or ""),
        )
        run = vm.state.apply_transaction(SpoofTransaction(transaction, from_=sender))
        if run.is_error:
            raise Reverted(run.output)
        return run.output, GAS_LIMIT - run.get_gas_remaining()

    def _edit(self, change: Callable[[Any], None]) -> None:
        """Change the state directly, and mine a block that holds the change."""
        state = self._chain.get_vm().state
        change(state)
        state.persist()
        self._chain.header = self._chain.header.copy(state_root=state.state_root)
        self.evm_mine()

    def eth_chainId(self) -> int:
        return CHAIN_ID

    def net_version(self) -> str:
        return str(CHAIN_ID)

    def web3_clientVersion(self) -> str:
        return "meshpeer-devnet"

    def eth_blockNumber(self) -> Any:
        return self._chain.get_canonical_head().block_number

    def eth_gasPrice(self) -> Any:
        return self._chain.header.base_fee_per_gas + TIP_WEI

    def eth_maxPriorityFeePerGas(self) -> int:
        return TIP_WEI

    def eth_getBalance(self, address: str, block: str = "latest") -> Any:
        return self._state(block).get_balance(_bytes(address))

    def eth_getCode(self, address: str, block: str = "latest") -> Any:
        return self._state(block).get_code(_bytes(address))

    def eth_getTransactionCount(self, address: str, block: str = "latest") -> Any:
        return self._state(block).get_nonce(_bytes(address))

    def eth_getBlockByNumber(self, block: str, whole: bool = False) -> Json:
        header = self._header(block)
        return {
            "number": header.block_number,
            "hash": header.hash,
            "parentHash": header.parent_hash,
            "timestamp": header.timestamp,
            "gasLimit": header.gas_limit,
            "gasUsed": header.gas_used,
            "baseFeePerGas": header.base_fee_per_gas,
            "transactions": [tx.hash for tx in self._chain.get_block_by_header(header).transactions],
        }

    def eth_call(self, call: Json, block: str = "latest") -> Any:
        output, _ = self._simulate(call, block)
        return output

    def eth_estimateGas(self, call: Json, block: str = "latest") -> int:
        _, gas_used = self._simulate(call, block)
        return gas_used * 11 // 10 + 5000  # each nested call holds back a 64th

    def eth_sendRawTransaction(self, raw: str) -> Any:
        self._set_next_time()
        transaction = self._chain.get_vm().get_transaction_builder().decode(_bytes(raw))
        _, receipt, run = self._chain.apply_transaction(transaction)
        header = self._chain.mine_block().header
        location = {
            "transactionHash": transaction.hash,
            "transactionIndex": 0,
            "blockHash": header.hash,
            "blockNumber": header.block_number,
        }
        offered_wei = header.base_fee_per_gas + transaction.max_priority_fee_per_gas
        self._receipts[transaction.hash] = location | {
            "from": transaction.sender,
            "to": transaction.to or None,
            "status": int(run.is_success),
            "gasUsed": receipt.gas_used,
            "effectiveGasPrice": min(transaction.max_fee_per_gas, offered_wei),
            "logs": [location | _log_fields(index, log) for index, log in enumerate(receipt.logs)],
        }
        return transaction.hash

    def eth_getTransactionReceipt(self, transaction: str) -> Json | None:
        return self._receipts.get(_bytes(transaction))

    def eth_getLogs(self, wanted: Json) -> list[Json]:
        first = self._header(wanted.get("fromBlock", "latest")).block_number
        last = self._header(wanted.get("toBlock", "latest")).block_number
        topics = [None if topic is None else _bytes(topic) for topic in wanted.get("topics", ())]
        return [
            entry
            for receipt in self._receipts.values()
            for entry in receipt["logs"]
            if first <= entry["blockNumber"] <= last
            and entry["address"] == _bytes(wanted["address"])
            and all(topic in (None, seen) for topic, seen in zip(topics, entry["topics"], strict=False))
        ]

    def evm_mine(self) -> int:
        self._set_next_time()
        self._chain.mine_block()
        return 0

    def evm_increaseTime(self, seconds: int) -> int:
        head_ahead_s = self._chain.get_canonical_head().timestamp - int(time.time())
        self._ahead_s = max(self._ahead_s, head_ahead_s) + seconds
        return self._ahead_s

    def anvil_setCode(self, address: str, code: str) -> None:
        self._edit(lambda state: state.set_code(_bytes(address), _bytes(code)))

    def anvil_setBalance(self, address: str, wei: str) -> None:
        self._edit(lambda state: state.set_balance(_bytes(address), int(wei, 16)))

    def answer(self, request: Json) -> Json:
        reply = {"jsonrpc": "2.0", "id": request.get("id")}
        name = str(request.get("method"))
        if name.partition("_")[0] not in NAMESPACES or not hasattr(self, name):
            return reply | {"error": {"code": -32601, "message": f"the embedded chain has no method {name}"}}
        try:
            return reply | {"result": _hex(getattr(self, name)(*request.get("params", ())))}
        except Reverted as revert:
            (output,) = revert.args
            reason = output[REASON_OFFSET:].rstrip(b"\0").decode(errors="replace")
            return reply | {
                "error": {"code": 3, "message": f"execution reverted: {reason}", "data": _hex(output)}
            }
        except Exception as error:  # py-evm raises many kinds of exception for a bad transaction
            return reply | {"error": {"code": -32000, "message": f"{type(error).__name__}: {error}"}}


def _parse_request(body: bytes) -> Json:
    # py-evm raises the recursion limit so far that deeply nested JSON would crash the interpreter.
    if body.count(b"[") + body.count(b"{") > MOST_BRACKETS:
        raise ValueError("too many arrays and objects")
    return dict(json.loads(body))


def serve(port: int) -> None:
    chain = EmbeddedChain()
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            try:
                request = _parse_request(self.rfile.read(int(self.headers["Content-Length"])))
            except (ValueError, TypeError):
                self.send_error(400, "Send one JSON-RPC request")
                return
            with lock:
                body = json.dumps(chain.answer(request)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments: object) -> None:
            pass

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
