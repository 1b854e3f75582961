"""With no secret, only one OS user is served."""

import os
import socket

import pytest
from support.ports import require_ipv6

from kvflow.control import users


@pytest.fixture(params=["netlink", "procfs"])
def way(request, monkeypatch):
    """Each way of asking the kernel, with the other one out of use."""
    unused = {"netlink": "_search_procfs", "procfs": "_ask_netlink"}[request.param]
    monkeypatch.setattr(users, unused, lambda *_: None)


def user_across(sock):
    owner = users.remote_owner(sock.getsockname(), sock.getpeername())
    return owner and owner.uid


@pytest.mark.parametrize(
    ("listen", "dial"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1")],
)
def test_only_an_end_that_a_process_holds_has_a_user(way, listen, dial):
    if ":" in listen + dial:
        require_ipv6()
    family = socket.AF_INET6 if ":" in listen else socket.AF_INET
    with (
        socket.create_server((listen, 0), family=family, dualstack_ipv6=listen == "::") as listener,
        socket.create_connection((dial, listener.getsockname()[1])) as dialer,
    ):
        assert user_across(dialer) is None
        with listener.accept()[0] as accepted:
            assert user_across(dialer) == user_across(accepted) == os.geteuid()
            assert users.remote_owner(accepted.getsockname(), accepted.getpeername()).is_this_user()
        assert user_across(dialer) is None
        assert users.remote_owner(dialer.getsockname(), dialer.getpeername()) is None


def test_a_listener_on_the_callers_port_is_not_taken_for_the_caller():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert users.remote_owner(("127.0.0.1", 9), listener.getsockname()) is None
