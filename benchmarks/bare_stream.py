"""One stream of unmodified py-libp2p (TCP, Noise, yamux) between two processes, at its best write size."""

import os
import sys
import time

import trio
from libp2p import new_host
from libp2p.crypto import ed25519, x25519
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.security.noise import transport as noise
from multiaddr import Multiaddr

PROTOCOL = "/bare/1"
WRITE_BYTES = 65_000


def bare_host():
    keys = ed25519.create_new_key_pair()
    security = noise.Transport(keys, x25519.create_new_key_pair().private_key)
    return new_host(key_pair=keys, sec_opt={noise.PROTOCOL_ID: security})


async def receive(size, address):
    async def drain(stream):
        left = size
        while left > 0:
            left -= len(await stream.read(2**20))
        await stream.write(b"!")

    host = bare_host()
    host.set_stream_handler(PROTOCOL, drain)
    async with host.run([Multiaddr(address)]):
        print(host.get_addrs()[0], flush=True)
        await trio.sleep_forever()


async def send(size, address):
    host, peer, data = bare_host(), info_from_p2p_addr(Multiaddr(address)), os.urandom(WRITE_BYTES)
    async with host.run([]):
        await host.connect(peer)
        stream = await host.new_stream(peer.peer_id, [PROTOCOL])
        began = time.perf_counter()
        for _ in range(0, size, WRITE_BYTES):
            await stream.write(data)
        await stream.read(1)
        print(time.perf_counter() - began, flush=True)
        os._exit(0)


if __name__ == "__main__":
    trio.run({"receive": receive, "send": send}[sys.argv[1]], int(sys.argv[2]), sys.argv[3])
