"""How peers find each other, and whom they refuse."""

import json
import os
import select
import shutil
import socket
import subprocess
import time

import pytest
import trio
from internet import Internet
from loopback import Board
from support import eventually, missing

from meshpeer.peer.messaging.link import Links
from meshpeer.peer.net.network import Setup, open_network
from meshpeer.peer.node.adapters import find_gpus
from meshpeer.protocol.codec import pack
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.messages import ListRecords, Records
from meshpeer.protocol.records import Contact, Machine, Offer, Record
from meshpeer.protocol.signed import Mesh, seal

T4 = ("--simulate", "t4")


@pytest.fixture
def internet():
    with Internet() as built:
        yield built


def providers(buyer):
    return {offer["provider"] for offer in buyer.json("offers")}


def test_on_a_lan_nothing_is_configured_and_a_closed_network_turns_outsiders_away(internet):
    site = internet.site()
    member, outsider = (internet.buyer(internet.behind(site)) for _ in range(2))
    member_id = member.json("join", "devnet")["id"]
    host = internet.node(
        internet.behind(site), "devnet", *T4, "--allow", member_id, "--member", member_id
    ).start()
    eventually(lambda: providers(member) == {host.id})
    assert member.ctl("run", "echo", "hi").stdout == b"hi\n"
    assert "its network is closed" in outsider.json("join", "devnet")["problem"]
    assert "not among its members" in outsider.ctl("run", "true", code=125).stderr
    assert "was turned away" in " ".join(host.status()["advice"])


def test_a_name_and_ipv6_lead_in_and_a_restart_needs_no_first_contact(internet):
    first = internet.node(internet.machine(), "devnet", "--relay").start()
    buyer = internet.buyer(machine := internet.machine())
    internet.name(buyer, "first.example", first.machine.ip6)
    machine.ip("route del default")  # it has only IPv6
    invitation = first.until()["invitation"]
    joined = buyer.json("join", "devnet", "--peer", f"/dns/first.example/tcp/4801/p2p/{first.id}")
    assert joined["problem"] is None
    wrapped = f"{invitation[:40]}\n  {invitation[40:]}\n"
    host = internet.node(internet.machine(), wrapped, *T4, "--allow", joined["id"]).start()
    first.until(lambda status: status["providers_known"])
    eventually(lambda: providers(buyer) == {host.id})
    first.kill()
    buyer.ctl("agent", "stop")
    assert buyer.ctl("run", "echo", "hi").stdout == b"hi\n"
    assert "cut short" in buyer.ctl("join", invitation[:-9], code=2).stderr


def test_a_wrong_announce_is_named_and_a_relay_stands_in(internet):
    relay = internet.node(internet.machine(), "devnet", "--relay").start()
    host = internet.node(internet.machine(), relay.until()["invitation"], *T4)
    config, stale = host.home / "meshpeer.toml", f"/ip4/{relay.machine.ip4}/tcp/4801"
    config.write_text(f'announce = ["{stale}"]\n{config.read_text()}')
    status = host.start().until(lambda status: status["relays"])
    assert f"`announce` leads to {relay.machine.ip4}" in status["advice"][0]
    assert b"`announce` leads to" in host.ctl("doctor", code=1).stdout


def test_a_stranger_cannot_send_a_node_into_its_own_network(internet):
    """Not even one that came in by a host on its own LAN, and so does dial some private addresses."""
    site, relay = internet.site(), internet.node(internet.machine(), "devnet", "--relay").start()
    buyer, printer = internet.buyer(internet.behind(site)), internet.behind(site)
    internet.name(buyer, "printer.example", printer.ip4)
    buyer_id = buyer.json("join", "devnet", "--no-mdns")["id"]
    options = (relay.until()["invitation"], *T4, "--allow", buyer_id, "--no-mdns")
    neighbour = internet.node(internet.behind(site), *options).start()
    neighbour.until(lambda status: status["relays"])
    buyer.ctl("join", "devnet", "--peer", f"/ip4/{neighbour.machine.ip4}/tcp/4801/p2p/{neighbour.id}")
    doors = []
    for machine in (printer, buyer.machine):
        with machine.entered():
            doors.append(internet.enter_context(socket.create_server(("", 631))))
    inward = [f"/ip4/{printer.ip4}", f"/ip6/::ffff:{printer.ip4}", "/dns4/printer.example", "/ip4/127.0.0.1"]
    addrs = [f"{host}/tcp/631{way}" for host in inward for way in ("", f"/p2p/{neighbour.id}/p2p-circuit")]
    stranger, mesh = Identity(os.urandom(32)), Mesh(name="devnet")

    async def lure(now_ms):
        offer = Offer(gpu=find_gpus("a100").devices[0].kind, count=1, price=0)
        machine = Machine(cpus=1, ram_bytes=1, disk_bytes=1)
        fields = {"offers": (offer,), "machine": machine, "runtimes": ("process",), "terms": None}
        record = seal(
            mesh, stranger, Record(sequence=now_ms, expires_ms=now_ms + 600_000, addrs=tuple(addrs), **fields)
        )
        async with open_network(stranger, mesh.id, Setup()) as network:
            contact = Contact(relay.id, (f"/ip4/{relay.machine.ip4}/tcp/4801",))
            await Links(network).request(contact, ListRecords(mesh=mesh.id, own=record), Records)
            board = Board()
            board.inspect = lambda data: None
            await network.subscribe(["meshpeer/1/devnet/a100"], board)
            while stranger.id not in await trio.to_thread.run_sync(providers, buyer):
                await network.publish(pack(record), ["meshpeer/1/devnet/a100"])

    with internet.machine().entered():
        trio.run(lure, int(time.time() * 1000))
    assert "not answering" in buyer.ctl("run", "--gpu", "a100", "true", code=125).stderr
    assert buyer.ctl("run", "--gpu", "t4", "echo", "hi").stdout == b"hi\n"
    assert select.select(doors, [], [], 0)[0] == []


def test_go_libp2p_connects_identifies_pings_and_calls_through_our_relay(internet):
    if not shutil.which("ipfs"):
        missing("kubo is not on PATH: see .ci/run")
    relay = internet.node(internet.machine(), "devnet", "--relay").start()
    host = internet.node(internet.behind(internet.site()), relay.until()["invitation"], *T4).start()
    machine, env = (
        internet.machine(),
        os.environ | {"IPFS_PATH": str(internet.folder / "ipfs"), "IPFS_TELEMETRY": "off"},
    )

    def ipfs(*words):
        return subprocess.run([*machine.inside, "ipfs", *words], env=env, capture_output=True, text=True)

    assert ipfs("init", "--empty-repo", "--profile", "test").returncode == 0  # no bootstrap, mDNS or autoconf
    ipfs("config", "--json", "Addresses.Swarm", json.dumps([f"/ip4/{machine.ip4}/tcp/4001"]))
    internet.spawn(*machine.inside, "ipfs", "daemon", "--routing", "dhtserver", env=env)
    eventually((internet.folder / "ipfs/api").exists, 60)
    through = next(addr for addr in host.until(lambda status: status["relays"])["addrs"] if "circuit" in addr)
    for node, addr in ((relay, f"/ip4/{relay.machine.ip4}/tcp/4801/p2p/{relay.id}"), (host, through)):
        assert "success" in (connected := ipfs("swarm", "connect", addr)).stdout, connected.stderr
        assert ipfs("ping", "-n", "1", node.id).stdout.count("Pong received") == 1
        spoken = json.loads(ipfs("id", node.id).stdout)["Protocols"]
        assert "/meshpeer/kad/1.0.0" in spoken
        assert "/ipfs/kad/1.0.0" not in spoken
    assert relay.id not in ipfs("stats", "dht").stdout
