from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshpeer.protocol import messages
from meshpeer.protocol.codec import dump, pack, unpack
from meshpeer.protocol.errors import PeerFault
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.leases import Bid, GpuReading
from meshpeer.protocol.manifest import unpack_manifest
from meshpeer.protocol.messages import Ask, Output, Start, decode, encode
from meshpeer.protocol.records import Need
from meshpeer.protocol.signed import Mesh, Signed, seal, unseal

ALICE, MESH = Identity(b"a" * 32), Mesh(name="lab")

is_open = st.one_of(
    st.builds(Output, stream=st.sampled_from([1, 2]), data=st.binary(min_size=1)),
    st.builds(Ask, nonce=st.binary(min_size=16, max_size=16), need=st.builds(Need, count=st.integers(1, 8))),
    st.builds(
        Start, command=st.tuples(st.text()), env=st.dictionaries(st.text("aZ_", min_size=1), st.text())
    ),
)
fields = sorted({name for kind in messages._KINDS.values() for name in kind.model_fields})
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(fields), inner),
    max_leaves=8,
)


@given(is_open)
def test_a_message_survives_the_wire(message):
    assert decode(encode(message)) == message


@given(st.binary() | st.tuples(st.sampled_from(list(messages._KINDS)), anything).map(dump))
def test_any_bytes_are_a_sound_message_or_the_peers_fault(data):
    with suppress(PeerFault):
        message = decode(data)
        assert decode(encode(message)) == message


@pytest.mark.parametrize(
    "data", [b"\x91" * 10**6, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x00", dump(("Ask", {}))]
)
def test_deep_huge_and_incomplete_data_is_refused(data):
    with pytest.raises(PeerFault):
        decode(data)


def test_unknown_fields_are_ignored():
    assert decode(dump(("Output", {"stream": 1, "data": b"x", "new": 1}))) == Output(stream=1, data=b"x")


@given(st.data())
def test_no_bit_of_an_envelope_can_change(data):
    packed = bytearray(pack(seal(MESH, ALICE, GpuReading(busy_percent=5))))
    packed[data.draw(st.integers(0, len(packed) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(PeerFault):
        unseal(MESH, GpuReading, envelope := unpack(Signed, bytes(packed)), envelope.signer)


def test_a_signature_is_for_one_kind_of_statement():
    envelope = seal(MESH, ALICE, GpuReading())
    assert unseal(MESH, GpuReading, envelope, ALICE.id) == GpuReading()
    with pytest.raises(PeerFault, match="forged"):
        unseal(MESH, Bid, envelope, ALICE.id)


def file(path, size=1):
    return {"path": path, "kind": "file", "size": size, "digest": bytes(32)}


def link(path, target):
    return {"path": path, "kind": "link", "target": target}


@pytest.mark.parametrize(
    "entries",
    [
        *([file(path)] for path in [b"../x", b"/etc/passwd", b"a/../../x", b"", b".", b"a\0", b"x" * 2000]),
        [file(b"no-folder/x")],
        [file(b"a"), file(b"a")],
        [file(b"a"), file(b"b", size=2)],
        [file(b"a", size=2**41)],
        [link(b"a", b"../x")],
        [link(b"a", b"/etc")],
        [link(b"a", b""), link(b"b", b"a")],
        [link(b"a", b""), file(b"a/x")],
    ],
)
def test_a_manifest_cannot_reach_outside_its_folder(entries):
    assert unpack_manifest(dump({"entries": [file(b"a"), link(b"b", b"a")]})).size == 1
    with pytest.raises(PeerFault):
        unpack_manifest(dump({"entries": entries}))
