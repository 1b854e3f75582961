"""Real registries on loopback ports, which a test can kill, freeze and restart.

async with server_of("etcd", tmp_path) as server:
    engine = kvflow.Engine(registry=server.url)
    ...
    server.kill()
    await server.start()
"""

import asyncio
import base64
import contextlib
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys

import aiohttp
from support import WAIT_TIMEOUT, require
from support.ports import holding_a_port

from kvflow.control.address import Address, parse_address

KINDS = ["tcp", "etcd"]

_SERVE = """
import asyncio, sys
from kvflow.registry import Registry

async def main():
    async with Registry(sys.argv[1], secret=sys.argv[2] or None):
        await asyncio.Event().wait()

asyncio.run(main())
"""


def server_of(kind, directory, **options):
    """`kind` is "local", whose `url` is None and which has no process, "tcp" or "etcd"."""
    if kind == "local":
        return contextlib.nullcontext(InProcess())
    return {"tcp": TcpServer, "etcd": EtcdServer}[kind](directory, **options)


def encoded(data):
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


class InProcess:
    url = None


class Server:
    """A process that comes back on the same port, which nobody else is given until `close`."""

    def __init__(self, directory, host):
        self._host, self._ports = host, contextlib.ExitStack()
        self.address = self._new_address()
        self._directory = directory / f"registry-{self.address.rpartition(':')[2]}"
        self._directory.mkdir()
        self._process = None

    async def __aenter__(self):
        try:
            await self.start()
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_):
        self.close()

    def close(self):
        self.kill()
        self._ports.close()

    async def start(self):
        """Start with no state, and wait until it serves."""
        shutil.rmtree(self._directory / "data", ignore_errors=True)
        await self.resume()

    async def resume(self):
        """Start with whatever it kept on disk."""
        log = self._directory / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(self._command(), stdout=output, stderr=output)
        async with asyncio.timeout(WAIT_TIMEOUT):
            while not await self._serving():
                assert self._process.poll() is None, log.read_text()
                await asyncio.sleep(0.02)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _new_address(self):
        return str(Address(self._host, self._ports.enter_context(holding_a_port(self._host))))


class TcpServer(Server):
    def __init__(self, directory, *, host="127.0.0.1", secret=""):
        super().__init__(directory, host)
        self.url = f"tcp://{self.address}"
        self.secret = secret

    def _command(self):
        return [sys.executable, "-c", _SERVE, self.address, self.secret]

    async def _serving(self):
        with contextlib.suppress(OSError), socket.create_connection(parse_address(self.address)):
            return True
        return False


class EtcdServer(Server):
    """`certificates` is a directory from `make_certificates`; clients must then show one too."""

    def __init__(self, directory, *, host="127.0.0.1", certificates=None):
        require(shutil.which("etcd"), "etcd is not installed")
        super().__init__(directory, host)
        self.url = f"{'etcds' if certificates else 'etcd'}://{self.address}"
        self.name = self._directory.name
        self.peer_url = f"http://{self._new_address()}"
        self.cluster = [self]
        self._client_url = f"{'https' if certificates else 'http'}://{self.address}"
        self._certificates = certificates
        self._token = None

    async def call(self, path, **request):
        """Ask etcd directly, as its administrator."""
        tls = True
        if self._certificates:
            tls = ssl.create_default_context(cafile=self._certificates / "ca.pem")
            tls.load_cert_chain(self._certificates / "client.pem", self._certificates / "client.key")
        options = {
            "json": request,
            "headers": {"Authorization": self._token} if self._token else {},
            "ssl": tls,
        }
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(WAIT_TIMEOUT)) as http,
            http.post(f"{self._client_url}/v3/{path}", **options) as response,
        ):
            response.raise_for_status()
            return await response.json()

    async def require_user(self, name, password):
        """Turn authentication on, with one user who may use keys under /kvflow/ and no others."""
        span = {"permType": "READWRITE", "key": encoded("/kvflow/"), "range_end": encoded("/kvflow0")}
        for user, secret in {"root": "root", name: password}.items():
            await self.call("auth/user/add", name=user, password=secret)
            await self.call("auth/role/add", name=user)
            await self.call("auth/user/grant", user=user, role=user)
        await self.call("auth/role/grant", name=name, perm=span)
        await self.call("auth/enable")
        self._token = (await self.call("auth/authenticate", name="root", password="root"))["token"]

    async def put_all(self, entries):
        """Write a dict of keys and bytes, in transactions of a size that etcd takes."""
        puts = [{"request_put": {"key": encoded(key), "value": encoded(entries[key])}} for key in entries]
        for at in range(0, len(puts), 64):
            await self.call("kv/txn", success=puts[at : at + 64])

    async def compact(self):
        """Drop all the history so far."""
        reply = await self.call("kv/put", key=encoded("elsewhere"))
        await self.call("kv/compaction", revision=reply["header"]["revision"], physical=True)

    async def leads(self):
        status = await self.call("maintenance/status")
        return status.get("leader") == status["header"]["member_id"]

    def _command(self):
        options = {
            "name": self.name,
            "data-dir": self._directory / "data",
            "listen-client-urls": self._client_url,
            "advertise-client-urls": self._client_url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": ",".join(f"{member.name}={member.peer_url}" for member in self.cluster),
            "heartbeat-interval": 50,
            "election-timeout": 500,
            "bcrypt-cost": 4,
        }
        if self._certificates:
            options |= {
                "cert-file": self._certificates / "server.pem",
                "key-file": self._certificates / "server.key",
                "trusted-ca-file": self._certificates / "ca.pem",
                "client-cert-auth": "true",
            }
        return ["etcd", *(f"--{name}={value}" for name, value in options.items())]

    async def _serving(self):
        self._token = None
        with contextlib.suppress(aiohttp.ClientError):
            return "leader" in await self.call("maintenance/status")
        return False


@contextlib.asynccontextmanager
async def etcd_cluster(directory, size=3):
    """Give the cluster's URL and its members."""
    members = [EtcdServer(directory) for _ in range(size)]
    try:
        async with asyncio.TaskGroup() as starts:
            for member in members:
                member.cluster = members
                starts.create_task(member.start())
        yield "etcd://" + ",".join(member.address for member in members), members
    finally:
        for member in members:
            member.close()


def make_certificates(directory):
    """Write ca.pem, and server and client .pem and .key files that it signs, for 127.0.0.1."""
    require(shutil.which("openssl"), "openssl is not installed")
    signed = (
        "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE "
        "-addext extendedKeyUsage=serverAuth,clientAuth"
    )
    for name, extra in {"ca": "-addext keyUsage=keyCertSign", "server": signed, "client": signed}.items():
        # No common name: with user authentication on, etcd's gateway refuses a certificate that has one.
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /O=kvflow-{name} -keyout {name}.key -out {name}.pem {extra}"
        )
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory
