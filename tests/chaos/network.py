"""A network namespace for each process, joined by a bridge on which nftables drops packets."""

import contextlib
import os
import re
import subprocess

from ..support.confine import CLONE_NEWNET, libc
from . import sandbox

_PORT = 7000

_RULES = """
table bridge chaos {
    set cut { type ipv4_addr . ipv4_addr; }
    chain forward {
        type filter hook forward priority 0;
        ip saddr . ip daddr @cut counter drop
    }
}
"""


def _run(command, script=""):
    return subprocess.run(command.split(), input=script, stdout=subprocess.PIPE, text=True, check=True).stdout


def enter(namespace):
    with open(namespace) as file:
        libc("setns", file.fileno(), CLONE_NEWNET)


def _current_namespace():
    """A path that names it for as long as this process lives."""
    return f"/proc/{os.getpid()}/fd/{os.open('/proc/thread-self/ns/net', os.O_RDONLY)}"


class Loopback:
    """All processes in the run's own namespace, where nothing can come between them."""

    def __init__(self, names):
        assert sandbox.inside()
        self.namespaces = dict.fromkeys(names, _current_namespace())
        self.addresses = {name: f"127.0.0.1:{port}" for port, name in enumerate(names, _PORT)}
        _run("ip link set dev lo up")


class Network:
    def __init__(self, names):
        assert sandbox.inside()
        hub = _current_namespace()
        self.namespaces = {}
        self._hosts = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
        self.addresses = {name: f"{host}:{_PORT}" for name, host in self._hosts.items()}
        self._cut = []
        _run("ip link add name hub up type bridge")
        for name, host in self._hosts.items():
            libc("unshare", CLONE_NEWNET)
            self.namespaces[name] = _current_namespace()
            wiring = [
                f"link add name wire up type veth peer name {name} netns {hub}",
                f"address add {host}/24 dev wire",
                "link set dev lo up",
            ]
            _run("ip -batch -", "\n".join(wiring))
            enter(hub)
        _run("ip -batch -", "\n".join(f"link set dev {name} master hub up" for name in names))
        _run("nft -f -", _RULES)

    @contextlib.contextmanager
    def cut(self, pairs):
        """Drop what the first of each pair sends to the second. Cuts may overlap."""
        self._cut += pairs
        self._apply()
        yield
        for pair in pairs:
            self._cut.remove(pair)
        self._apply()

    def dropped(self):
        return int(re.search(r"packets (\d+)", _run("nft list chain bridge chaos forward"))[1])

    def _apply(self):
        additions = [
            f"add element bridge chaos cut {{ {self._hosts[src]} . {self._hosts[dst]} }}"
            for src, dst in set(self._cut)
        ]
        _run("nft -f -", "\n".join(["flush set bridge chaos cut", *additions, ""]))
