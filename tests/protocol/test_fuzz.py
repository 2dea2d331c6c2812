"""The decoders, on damaged copies of all that a real job sends. `make fuzz` runs these for longer."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from scenes import market, run

from meshpeer.protocol.codec import dump, load, pack
from meshpeer.protocol.errors import PeerFault
from meshpeer.protocol.manifest import Entry, Manifest, unpack_manifest
from meshpeer.protocol.messages import decode, encode, tag_of
from meshpeer.simulations.simulator import simulate

MANIFEST = Manifest(
    entries=(
        Entry(path=b"a", kind="folder"),
        Entry(path=b"a/b", kind="file", size=3, digest=bytes(32), executable=True),
        Entry(path=b"c", kind="link", target=b"a/b"),
    )
)
PATHS = st.lists(st.sampled_from([b"a", b"b", b"c", b"/", b".", b"..", b"\0"]), max_size=6).map(b"".join)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary()
    | PATHS,
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=3,
)


@cache
def messages():
    """One of each kind."""
    frames = {}

    async def play(sim):
        sim.transport.wire = lambda sender, receiver, frame: [
            frames.setdefault(tag_of(frame), frame) and frame
        ]
        buyer, _ = await market(sim)
        buyer.files.data[Path("/in/a")] = b"a"
        await run(buyer, "echo hi; cp a $MESH_CHECKPOINT/a; sleep 9; cp a $MESH_OUTPUT/a", dir="/in")

    simulate(1, play)
    assert len(frames) > 20
    return [frame for frame in frames.values() if len(frame) < 5000]


def replace_a_part(draw, value):
    if isinstance(value, dict | tuple) and value and draw(st.integers(0, 9)):
        changed = dict(value) if isinstance(value, dict) else list(value)
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        changed[key] = replace_a_part(draw, value[key])
        return changed
    return draw(VALUES)


@st.composite
def damaged(draw, seeds):
    data = draw(st.sampled_from(seeds()))
    if draw(st.booleans()):
        return dump(replace_a_part(draw, load(data)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.integers(0, 4)) :]
    return data


@given(damaged(messages))
def test_a_damaged_message_is_sound_or_the_peers_fault(data):
    try:
        message = decode(data)
    except PeerFault as fault:
        said = str(fault)
    else:
        said = ""
        assert decode(encode(message)) == message
    assert said.isprintable()


@given(damaged(lambda: [pack(MANIFEST)]))
def test_a_damaged_manifest_stays_in_its_folder_or_is_refused(data):
    with suppress(PeerFault):
        entries = unpack_manifest(data).entries
        links = [entry for entry in entries if entry.kind == "link"]
        for path in [entry.path for entry in entries] + [link.target for link in links]:
            assert (os.path.normpath(b"/root/" + path) + b"/").startswith(b"/root/")
            assert not any(path.startswith(link.path + b"/") for link in links)
