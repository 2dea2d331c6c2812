"""The rules on addresses, read without dialling any; and invitations."""

from ipaddress import ip_address, ip_interface

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshpeer.peer.config.chains import KNOWN
from meshpeer.peer.config.invitation import invite, read_invitation
from meshpeer.peer.config.settings import NetworkSettings
from meshpeer.peer.config.settings_file import check
from meshpeer.peer.net import connection_gater
from meshpeer.protocol.addresses import PORT, parse_endpoint, plain_ip, source_of
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.records import Contact

PEER = Identity(bytes(32)).id
HOST = Contact(PEER, ("/ip4/192.168.1.9/tcp/4801", "/ip4/198.51.100.9/tcp/4801"))


@pytest.fixture
def may_dial(monkeypatch):
    own = [ip_interface("203.0.113.5/24"), ip_interface("2001:db8:1::5/64")]
    monkeypatch.setattr(connection_gater, "own_interfaces", lambda: own)

    def judge(ip, port=22, *, trusted=False, **rules):
        return connection_gater.ConnectionGater(PEER, connection_gater.Rules(**rules)).may_dial(
            plain_ip(ip), port, trusted=trusted
        )

    return judge


@pytest.mark.parametrize(
    "ip",
    [
        *("169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fe80::1"),
        *("::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "0.0.0.0", "::", "224.0.0.251"),
    ],
)
async def test_metadata_is_dialled_on_nobodys_word(may_dial, ip):
    assert not may_dial(ip, trusted=True, loopback=True, dial=["0.0.0.0/0", "::/0"])


@pytest.mark.parametrize(
    "ip",
    ["10.1.2.3", "172.31.0.1", "100.64.0.1", "fd12::1", "64:ff9b::a00:1", "203.0.113.6", "2001:db8:1::6"],
)
async def test_a_private_address_or_a_neighbours_takes_trust(may_dial, ip):
    assert (may_dial(ip), may_dial(ip, trusted=True), may_dial(ip, dial=[ip])) == (False, True, True)


async def test_the_exceptions(may_dial):
    assert all(map(may_dial, ["198.51.100.1", "2001:db8:2::1", "64:ff9b::c633:6401"]))
    assert (may_dial("203.0.113.6", PORT), may_dial("10.0.0.1", PORT)) == (True, False)
    assert [may_dial("127.0.0.1", trusted=True, loopback=each) for each in (False, True)] == [False, True]
    assert source_of(ip_address("2001:db8::1")) == source_of(ip_address("2001:db8::2"))


@given(st.from_regex(r"/(ip4|ip6|dns)/[0-9a-f.:]{1,16}/tcp/[1-9][0-9]{0,4}", fullmatch=True) | st.text())
def test_an_address_reads_back_the_same_or_not_at_all(text):
    assert (endpoint := parse_endpoint(text)) is None or str(endpoint) == text


@pytest.mark.parametrize(
    "paste",
    [
        lambda word: word,
        lambda word: f" `{word[:30]}\r\n{word[30:]}`.",
        lambda word: f"({word.replace('meshpeer', 'Meshpeer', 1)})",
        lambda word: word.partition(":")[2],
    ],
)
def test_an_invitation_survives_a_paste_and_keeps_secrets(paste):
    base = KNOWN["base"]
    chain = {"rpc_url": "https://node.example/KEY", "chain_id": base.chain_id, "token": base.token}
    chain |= {"token_name": "USD Coin", "token_version": "2", "confirmations": 5}
    fields = {"name": "lab", "chain": chain, "members": [f"{HOST.addrs[0]}/p2p/{PEER}"]}
    invited = read_invitation(paste(invite(check(NetworkSettings, fields), [HOST])))
    assert (invited.name, invited.peers, invited.members) == (
        "lab",
        (f"{HOST.addrs[1]}/p2p/{PEER}",),
        (PEER,),
    )
    assert (invited.rpc_url, invited.chain_options(None, (), None)) == (None, ("base", (), None))


@given(st.data())
def test_an_invitation_that_is_cut_short_is_refused(data):
    word = invite(NetworkSettings(name="lab"), [HOST])
    assert read_invitation("my-lab") is None
    with pytest.raises(InputError, match="cut short"):
        read_invitation(word[: data.draw(st.integers(len("meshpeer:"), len(word) - 1))])
