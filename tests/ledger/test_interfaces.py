"""The two ways to encode a call agree, and web3 is loaded only where it is needed, and safely."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from chain_stage import Stage
from eth_account import Account
from rpc_proxy import Proxy

from meshpeer.ledger import rpc
from meshpeer.ledger.chain import ChainDown
from meshpeer.ledger.contracts.interfaces import CHANNELS_ABI, TOKEN_ABI

ADDRESS = Account.from_key(b"k" * 32).address
CONFIG = (*[ADDRESS] * 5, 900, b"s" * 32)


def run_python(script, *arguments):
    ran = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    ("abi", "function", "arguments"),
    [
        (CHANNELS_ABI, "deposit", (CONFIG, 7, ADDRESS, b"proof")),
        (CHANNELS_ABI, "claim", ([((CONFIG, 7), b"s" * 65, 5)] * 2,)),
        (CHANNELS_ABI, "multicall", ([b"one", b"two"],)),
        (CHANNELS_ABI, "channels", (b"c" * 32,)),
        (TOKEN_ABI, "DOMAIN_SEPARATOR", ()),
        (
            TOKEN_ABI,
            "transferWithAuthorization",
            (ADDRESS, ADDRESS, 1, 2, 3, b"n" * 32, 27, *[b"r" * 32] * 2),
        ),
    ],
)
def test_web3_and_its_codec_give_the_same_bytes(abi, function, arguments):
    assert abi.encode_call(function, *arguments) == abi.build_call(function, *arguments)


@pytest.mark.parametrize("data", [None, {}, "0x", "0x12345678"])
def test_an_unknown_error_has_no_description(data):
    assert CHANNELS_ABI.describe_error(data) is None


@pytest.fixture
def s(embedded):
    return Stage(embedded)


@pytest.mark.parametrize("change", [{"data": "0x12"}, {"data": None}, {"topics": []}, {"topics": ["0x12"]}])
async def test_a_malformed_event_is_the_nodes_fault(s, embedded, monkeypatch, change):
    monkeypatch.setattr(rpc, "BACK_OFF_S", ())
    deposit = await s.chain.deposit(s.config, await s.authorize(10))
    logs = embedded.call("eth_getTransactionReceipt", deposit)["logs"]
    (created,) = [log for log in logs if log["topics"][0] == CHANNELS_ABI.event_topic("ChannelCreated")]
    with Proxy(embedded.url) as proxy:
        answer = 200, {"result": [created | change]}
        proxy.meddle = lambda request: answer if request["method"] == "eth_getLogs" else None
        with pytest.raises(ChainDown, match="malformed answer"):
            await s.connect(s.agent, urls=[proxy.url]).openings(None)


LOADED_BY_SETTLEMENT = """
import sys, threading, trio
sys.path.append(sys.argv[2])
from chain_stage import Stage
from meshpeer.simulations.dev_chain import DevChain

importers = []

def note_importer(event, arguments):
    if event == "import" and arguments[0] == "web3":
        importers.append(threading.current_thread())

async def main(s):
    await s.chain.deposit(s.config, await s.authorize(100))
    await s.chain.transfer(await s.transfer(10))
    await s.seen()
    await s.chain.gas()
    assert not importers
    await s.chain.claim([s.row(10)])
    assert importers and threading.main_thread() not in importers

sys.addaudithook(note_importer)
trio.run(main, Stage(DevChain(sys.argv[1])))
"""


def test_web3_is_first_loaded_by_a_claim_and_not_on_the_event_loop(embedded):
    run_python(LOADED_BY_SETTLEMENT, embedded.url, str(Path(inspect.getfile(Stage)).parent))


DEEP_JSON = """
import json, sys, threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from meshpeer.ledger import lazy_imports, rpc
from meshpeer.protocol import codec
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.leases import Voucher

DEEP = b"[" * 10**6
limit = sys.getrecursionlimit()

def refuses(error, call, *arguments):
    try:
        call(*arguments)
    except error:
        return True

class DeepNode(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(DEEP)

loading = threading.Thread(target=getattr(lazy_imports, sys.argv[1]))
loading.start()
while loading.is_alive():
    assert refuses(RecursionError, json.loads, DEEP)
assert "py_ecc" in sys.modules and sys.getrecursionlimit() == limit

assert refuses(RecursionError, json.loads, DEEP)
assert refuses(MeshError, codec.unpack, Voucher, b"\\x91" * 10**5)
server = HTTPServer(("127.0.0.1", 0), DeepNode)
threading.Thread(target=server.serve_forever, daemon=True).start()
assert refuses(rpc.NodeFault, rpc.Node(f"http://127.0.0.1:{server.server_port}").call, "eth_chainId")
"""


@pytest.mark.parametrize("loader", ["eth_account", "offline_web3"])
def test_deep_nesting_is_refused_during_and_after_the_import(loader):
    run_python(DEEP_JSON, loader)


def test_the_embedded_chain_refuses_deep_nesting(embedded):
    assert requests.post(embedded.url, b"[" * 10**6).status_code == 400
    assert embedded.call("eth_chainId")
