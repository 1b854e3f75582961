"""A real kube-apiserver, and ways to talk to it."""

import asyncio
import contextlib
import json
import os
import secrets
import ssl

import aiohttp
from registry.servers import EtcdServer

from .daemons import run, running

NAMESPACE = "kvflow"
START_TIMEOUT = 90


class ControlPlane:
    """It serves on `network`'s node. `kubeconfig` is its administrator's."""

    def __init__(self, folder, network):
        self.folder, self._network = folder, network
        self.kubeconfig = folder / "kubeconfig"

    async def start(self, stack):
        folder, token = self.folder, secrets.token_hex()
        etcd = await stack.enter_async_context(EtcdServer(folder))
        await run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=api"),
            *("-addext", f"subjectAltName=IP:{self._network.node}"),
            *("-keyout", key := folder / "api.key", "-out", certificate := folder / "api.crt"),
        )
        (tokens := folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = running(
            folder,
            "kube-apiserver",
            etcd_servers=f"http://{etcd.address}",
            bind_address=self._network.node,
            advertise_address=self._network.node,
            service_cluster_ip_range=self._network.services,
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=key,
            service_account_signing_key_file=key,
        )
        stack.enter_context(server)
        url = self._network.url(self._network.node, 6443, "https")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "it", "cluster": {"server": url, "certificate-authority": str(certificate)}}
            ],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it", "namespace": NAMESPACE}}],
            "current-context": "it",
        }
        self.kubeconfig.write_text(json.dumps(config))
        self._environment = os.environ | {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(folder / "cache"),
        }
        session = aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=certificate)),
            headers={"Authorization": f"Bearer {token}"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=1 << 20,
        )
        self._http = await stack.enter_async_context(session)
        async with asyncio.timeout(START_TIMEOUT):
            while not await self._is_ready():
                await asyncio.sleep(0.2)

    async def run(self, *command, input=""):
        return await run(*command, input=input, env=self._environment)

    async def kubectl(self, *words, input=""):
        return await self.run("kubectl", *words, input=input)

    async def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        async with self._http.request(method, path, json=body, headers={"Content-Type": kind}) as reply:
            if not reply.ok:
                raise Refused(reply.status, await reply.text())
            return await reply.json()

    async def watch(self, path):
        """Give each object as it is now, and then after each change."""
        # With no version, the server waits 3 s for its cache to catch up with etcd, and then fails. Beside
        # Debian's etcd, that cache moves only when an object of this kind changes.
        query = {"watch": "true", "resourceVersion": "0"}
        async with self._http.get(path, params=query, raise_for_status=True) as reply:
            async for line in reply.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise Refused(event["object"]["code"], event["object"]["message"])
                yield event["object"]

    async def add_namespace(self, name, standard):
        """Its pods must meet that Pod Security Standard, and so must templates, or kubectl is warned."""
        labels = {f"pod-security.kubernetes.io/{mode}": standard for mode in ("enforce", "warn")}
        await self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        await self.call(
            "POST", f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}}
        )

    async def apply(self, overlay, namespace=NAMESPACE):
        """Give the objects as the server has stored them."""
        strictly = "--validate=strict", "--warnings-as-errors"
        listing = await self.kubectl("apply", "-k", overlay, "-n", namespace, *strictly, "-o", "json")
        return json.loads(listing)["items"]

    async def _is_ready(self):
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with self._http.get("/readyz") as reply:
                return reply.ok
        return False


class Refused(Exception):
    @property
    def status(self):
        return self.args[0]
