"""A real DDP run on two hosts, each in a network namespace of its own."""

import json
import re

import pytest
from internet import SELLING, Internet
from support import TINYLM, eventually, need_torch


@pytest.mark.timeout(240)
def test_a_group_that_loses_a_host_resumes_from_its_checkpoint(tmp_path):
    need_torch()
    with Internet() as net:
        buyer, chain = net.buyer(net.machine()), ("devnet", "--rpc", net.chain())
        selling = *SELLING, "--allow", buyer.json("join", *chain)["id"]
        first = net.node(net.machine(), *chain, *selling).start()
        invitation = first.until()["invitation"]
        hosts = {
            host.id: host
            for host in (first, *(net.node(net.machine(), invitation, *selling).start() for _ in "ab"))
        }
        buyer.ctl("join", invitation)
        eventually(lambda: len(buyer.json("offers")) == 3, 60)
        train = ["torchrun", "train.py", "--steps", "60", "--save-every", "20", "--pause", "0.1"]
        job = buyer.detach("--nodes", "2", "--dir", TINYLM, "--out", tmp_path, "--", *train)
        eventually(lambda: buyer.json("status", f"{job}-1")["checkpoint_ms"], 120)
        assert buyer.ctl("exec", "--node", "1", job, "--", "sh", "-c", "echo $NODE_RANK").stdout == b"1\n"
        hosts[lost := buyer.json("status", f"{job}-1")["attempts"][0]["provider"]].kill()
        ended = buyer.json("wait", job)
        assert [attempt["provider"] == lost for attempt in ended["attempts"]].count(True) == 1
        starts = re.findall(
            rb"rank (\d) of 2 starts at step (\d+)", buyer.json("logs", job)["stdout"].encode()
        )
        assert sorted(starts[:2]) == [(b"0", b"0"), (b"1", b"0")]
        assert (len(ended["attempts"]), len(starts), starts[2][1] == starts[3][1] in (b"20", b"40")) == (
            4,
            4,
            True,
        )
        assert json.loads((tmp_path / "metrics.json").read_text())["loss"] < 2.3
        buyer.ctl("verify", "-", input=buyer.ctl("receipts", job, "--json").stdout)
