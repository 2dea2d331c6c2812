"""A devnet's provider under abuse, with a paid job running, and an honest buyer who keeps calling anew."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import abusers
import psutil
import trio
from support import eventually

from meshpeer.peer.config.settings import NetworkSettings
from meshpeer.peer.config.settings_file import load
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.net.stream import FramedStream
from meshpeer.peer.node.adapters import keys_of
from meshpeer.protocol.messages import PROTOCOL, Ask, BidMessage
from meshpeer.protocol.records import Need
from meshpeer.sdk import Mesh


async def _ask(caller, identity):
    """From the TCP handshake to a signed bid."""
    async with trio.open_nursery() as nursery:
        began = time.perf_counter()
        link = Link(await FramedStream.open(await caller.connect(nursery, identity), PROTOCOL))
        await link.send(Ask(nonce=bytes(16), need=Need()))
        await link.receive(BidMessage)
        nursery.cancel_scope.cancel()
    return time.perf_counter() - began


def besiege(buyer, honest, seconds, *crews):
    """Each crew is a process, and names its kinds of abuse. `honest` is a home that the host allows."""
    host, network = buyer.net["peers"][0], load(NetworkSettings, buyer.home / "network.toml")
    process, identity = psutil.Process(host["pid"]), keys_of(honest.home, network, "buyer").identity
    caller = abusers.Caller(host["addrs"][0], network.mesh)
    command = [
        sys.executable,
        abusers.__file__,
        host["addrs"][0],
        network.mesh.model_dump_json(),
        str(seconds),
    ]
    with Mesh(buyer.home) as mesh:
        job = mesh.submit(["sh", "-c", "echo up; exec sleep 3600"])
        eventually(job.logs)
        seen = SimpleNamespace(answers_s=[], rss=[process.memory_info().rss], states=set(), unpaid_ms=[])
        floods = [subprocess.Popen([*command, *kinds], stdout=subprocess.PIPE) for kinds in crews]
        for flood in floods:
            flood.stdout.readline()
        while any(flood.poll() is None for flood in floods):
            seen.answers_s.append(trio.run(_ask, caller, identity))
            seen.rss.append(process.memory_info().rss)
            status = job.status()
            seen.states.add((status["state"], len(status["attempts"])))
            attempt = status["attempts"][0]
            seen.unpaid_ms.append(time.time() * 1000 - attempt["started_ms"] - attempt["billed_ms"])
            time.sleep(0.2)
        seen.rounds = {kind: n for flood in floods for kind, n in json.loads(flood.communicate()[0]).items()}
        job.cancel()
    seen.log = (buyer.hosts[0].home / "provider.log").read_text()
    return seen
