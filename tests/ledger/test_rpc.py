"""The limit on the size of a node's answer."""

import pytest
from rpc_proxy import Proxy

from meshpeer.ledger import rpc
from meshpeer.ledger.chain import ChainDown
from meshpeer.protocol.limits import MIB


def test_an_answer_over_the_limit_is_a_fault_of_the_node(monkeypatch):
    monkeypatch.setattr(rpc, "ANSWER_BYTES", MIB)
    with Proxy("") as server:  # it answers everything itself, so no node is behind it
        server.meddle = lambda request: (200, {"result": "x" * request["params"][0]})
        node = rpc.Node(server.url)
        assert len(node.call("eth_call", MIB - 100)) == MIB - 100
        with pytest.raises(ChainDown, match="gives an answer over the limit of 1 MiB"):
            rpc.Rpc([server.url]).attempt(lambda node: node.call("eth_call", MIB))
        with pytest.raises(rpc.NodeRefused):  # so the search for channels asks for fewer blocks
            node.call("eth_getLogs", MIB)
