"""Who is calling a local port, by the method for macOS. psutil offers the same calls on Linux."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
from support import missing

from meshpeer.peer.web.http import local_port

NOBODY = 65534


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(
        local_port, "sys", type("Mac", (), {"platform": "darwin", "byteorder": sys.byteorder})
    )
    with socket.create_server(("127.0.0.1", 0)) as made:
        made.settimeout(30)
        yield made


def admits(server):
    accepted, caller = server.accept()
    with accepted:
        return local_port.is_ours(caller, accepted.getsockname())


@pytest.mark.parametrize(("user", "admitted"), [(None, True), (NOBODY, False)])
def test_only_this_users_processes_are_let_in(server, user, admitted):
    if user and os.geteuid():
        missing("only root can call as another user")
    command = ["busybox", "nc", *map(str, server.getsockname())]
    with subprocess.Popen(command, user=user, stdin=subprocess.PIPE) as caller:
        assert admits(server) is admitted
        caller.kill()


def test_a_caller_with_an_ipv6_socket_is_recognised(server):
    with socket.create_connection(("::ffff:127.0.0.1", server.getsockname()[1])):
        assert admits(server)
    assert local_port._is_same_end(("::7f00:1", 80), ("127.0.0.1", 80))
    assert not local_port._is_same_end(("2001:db8::7f00:1", 80), ("127.0.0.1", 80))


def test_a_caller_that_has_gone_is_refused(server):
    socket.create_connection(server.getsockname()).close()
    assert not admits(server)


def test_a_caller_is_refused_if_the_system_will_not_say_who_it_is(server, monkeypatch):
    def deny(process, kind):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "net_connections", deny)
    with socket.create_connection(server.getsockname()):
        assert not admits(server)
