"""Stands in for the scheduler and the kubelet: starts, probes and stops each pod as Kubernetes does.

It restarts nothing. A server that ends by itself, is not alive or has to be killed fails the test.
"""

import asyncio
import contextlib
import datetime
import os
import signal

import aiohttp

from . import containers, policies
from .control_plane import Refused
from .network import path_of

NODE = "node"


class Pod:
    def __init__(self, listed, folder):
        metadata, self.spec = listed["metadata"], listed["spec"]
        self.name, self.namespace, self.labels = metadata["name"], metadata["namespace"], metadata["labels"]
        self.uid, self.path = metadata["uid"], f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self.annotations = metadata.get("annotations", {})
        [self.container] = self.spec["containers"]
        self.component = self.labels.get("app.kubernetes.io/component")
        self.ports = {each["name"]: each["containerPort"] for each in self.container.get("ports", ())}
        self.folder = folder / f"{self.name}-{self.uid[:4]}"
        self.log = self.folder / "log"
        self.host = self.network_namespace = None
        self.ready, self.deleted = False, asyncio.Event()


class Kubelet:
    def __init__(self, api, network, folder):
        self.running, self.ended = [], []
        self._api, self._network, self._folder = api, network, folder
        self._known, self._pulls = {}, {}

    async def run(self):
        await self._api.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})
        address = {"type": "InternalIP", "address": str(self._network.node)}
        await self._api.call("PATCH", f"/api/v1/nodes/{NODE}/status", {"status": {"addresses": [address]}})
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(connector=connector) as self._http, asyncio.TaskGroup() as tasks:
            async for listed in self._api.watch("/api/v1/pods"):
                if not (pod := self._known.get(uid := listed["metadata"]["uid"])):
                    pod = self._known[uid] = Pod(listed, self._folder)
                    tasks.create_task(self._run_pod(pod))
                if "deletionTimestamp" in listed["metadata"]:
                    pod.deleted.set()

    @contextlib.contextmanager
    def pulling(self, image):
        """Meanwhile no pod with that image starts."""
        self._pulls[image] = asyncio.Event()
        yield
        self._pulls.pop(image).set()

    async def update_secrets(self):
        """A real kubelet does this by itself, every minute or so."""
        for pod in list(self.running):
            await containers.write_secrets(pod, self._api)

    async def _run_pod(self, pod):
        binding = {"metadata": {"name": pod.name}, "target": {"name": NODE}}
        await self._api.call("POST", f"{pod.path}/binding", binding)
        if pull := self._pulls.get(pod.container["image"]):
            await pull.wait()
        pod.folder.mkdir(parents=True)
        with self._network.attach() as (pod.host, pod.network_namespace):
            self.running.append(pod)
            listing = await self._api.call("GET", "/apis/networking.k8s.io/v1/networkpolicies")
            policies.enforce(listing["items"], self.running)
            await containers.write_secrets(pod, self._api)
            await self._run_container(pod)
            self.running.remove(pod)
        self.ended.append(pod)
        with contextlib.suppress(Refused):
            await self._api.call(
                "DELETE", pod.path, {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
            )

    async def _run_container(self, pod):
        command, environment = await containers.command_of(pod, self._api)
        with pod.log.open("w") as log:
            process = await asyncio.create_subprocess_exec(
                *("nsenter", f"--net={path_of(pod.network_namespace)}", *command),
                env=environment,
                stdout=log,
                stderr=log,
            )
        try:
            async with asyncio.TaskGroup() as tasks:
                probing = tasks.create_task(self._probe(pod))
                stopping = tasks.create_task(self._stop_when_deleted(pod, process))
                status = await process.wait()
                probing.cancel()
                stopping.cancel()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        # Some servers, such as etcd, end by raising the signal again.
        stopped = pod.deleted.is_set() and status in (0, 128 + signal.SIGTERM)
        assert stopped, f"{pod.name} ended with {status}:\n{pod.log.read_text()[-6000:]}"

    async def _stop_when_deleted(self, pod, process):
        await pod.deleted.wait()
        os.kill(containers.server_pid(process), signal.SIGTERM)
        await asyncio.sleep(pod.spec["terminationGracePeriodSeconds"])
        process.kill()

    async def _probe(self, pod):
        await self._report(pod, ready=False)
        if startup := pod.container.get("startupProbe"):
            assert await anext(self._verdicts(pod, startup)), f"{pod.name} did not start"
        async with asyncio.TaskGroup() as tasks:
            if liveness := pod.container.get("livenessProbe"):
                tasks.create_task(self._keep_alive(pod, liveness))
            if not (readiness := pod.container.get("readinessProbe")):
                return await self._report(pod, ready=True)
            async for ready in self._verdicts(pod, readiness):
                if ready != pod.ready:
                    await self._report(pod, ready=ready)

    async def _keep_alive(self, pod, probe):
        async for alive in self._verdicts(pod, probe):
            assert alive or pod.deleted.is_set(), f"{pod.name} failed its liveness probe"

    async def _verdicts(self, pod, probe):
        """True for each success, and False for each failure from the threshold on."""
        assert probe["successThreshold"] == 1 and "initialDelaySeconds" not in probe
        url = self._network.url(pod.host, pod.ports[probe["httpGet"]["port"]]) + probe["httpGet"]["path"]
        failures = 0
        while True:
            failures += 1
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(probe["timeoutSeconds"]), self._http.get(url) as reply:
                    failures *= not 200 <= reply.status < 400
            if not 0 < failures < probe["failureThreshold"]:
                yield not failures
            await asyncio.sleep(probe["periodSeconds"])

    async def _report(self, pod, *, ready):
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = {
            "phase": "Running",
            "podIP": str(pod.host),
            "podIPs": [{"ip": str(pod.host)}],
            "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}],
        }
        await self._api.call("PATCH", f"{pod.path}/status", {"status": status})
        pod.ready = ready
