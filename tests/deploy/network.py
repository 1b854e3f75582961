"""What a CNI plugin would do: a network namespace and an address for each pod, routed through the node."""

import contextlib
import ipaddress
import os
import subprocess
from pathlib import Path

from chaos import sandbox
from support.confine import CLONE_NEWNET, libc

from kvflow.control.address import Address

# The pods' and the Services' ranges. All are reserved for documentation, and exist only in these namespaces.
FAMILIES = {"IPv4": ("192.0.2.0/24", "198.51.100.0/24"), "IPv6": ("2001:db8:1::/112", "2001:db8:2::/112")}


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _open_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def path_of(namespace):
    return f"/proc/{os.getpid()}/fd/{namespace}"


class Network:
    """Making one moves this thread into a new network namespace, which is the node's."""

    def __init__(self, family):
        assert sandbox.inside()
        self.pods, self.services = map(ipaddress.ip_network, FAMILIES[family])
        self._hosts = self.pods.hosts()
        self.node = next(self._hosts)
        self._at_once = "nodad" if self.pods.version == 6 else ""
        libc("unshare", CLONE_NEWNET)
        self._node_namespace = _open_namespace()
        for switch in ("ipv4/ip_forward", "ipv6/conf/all/forwarding"):
            Path("/proc/sys/net", switch).write_text("1")
        Path("/proc/sys/net/ipv6/conf/default/accept_dad").write_text("0")
        _ip(
            "link set dev lo up",
            "link add name uplink up type veth peer name nowhere",
            "link set dev nowhere up",
            f"address add {self.node} dev uplink {self._at_once}",
            f"route add {self.services} dev uplink",  # kube-proxy rewrites only what has a route.
        )

    @staticmethod
    def url(host, port, scheme="http"):
        return f"{scheme}://{Address(str(host), port)}"

    @contextlib.contextmanager
    def attach(self):
        """Give a new pod's address and namespace. No address is used twice."""
        host = next(self._hosts)
        wire = f"pod{int(host) & 0xFF}"
        libc("unshare", CLONE_NEWNET)
        namespace = _open_namespace()
        try:
            _ip(
                "link set dev lo up",
                f"link add name eth0 up type veth peer name {wire} netns {path_of(self._node_namespace)}",
                f"address add {host} dev eth0 {self._at_once}",
                f"route add {self.node} dev eth0",
                f"route add default via {self.node} dev eth0",
            )
        finally:
            libc("setns", self._node_namespace, CLONE_NEWNET)
        _ip(
            f"link set dev {wire} up",
            f"address add {self.node} dev {wire} {self._at_once}",
            f"route add {host} dev {wire}",
        )
        try:
            yield host, namespace
        finally:
            _ip(f"link delete dev {wire}")
            os.close(namespace)

    @contextlib.contextmanager
    def entered(self, namespace):
        """A socket that is made meanwhile stays in that namespace. Await nothing here."""
        libc("setns", namespace, CLONE_NEWNET)
        try:
            yield
        finally:
            libc("setns", self._node_namespace, CLONE_NEWNET)
