"""One node with Kubernetes' own controllers, kube-proxy and CoreDNS, and stand-ins for the rest."""

import asyncio
import contextlib

from support.confine import libc

from .containers import read_secret
from .control_plane import NAMESPACE, ControlPlane
from .daemons import running
from .kubelet import NODE, Kubelet
from .network import Network
from .paths import DEPLOY

ROLLOUT_TIMEOUT = 400
WORKLOADS = {
    "etcd": "statefulset/kvflow-etcd",
    "store": "statefulset/kvflow-store",
    "prefill": "deployment/kvflow-prefill",
    "decode": "deployment/kvflow-decode",
    "proxy": "deployment/kvflow-proxy",
}

_CONTROLLERS = "deployment,replicaset,statefulset,endpointslice,disruption"
_MS_BIND = 0x1000


@contextlib.asynccontextmanager
async def cluster_in(folder, family):
    """This thread is then on its node, and resolves the names of the fleet's Services."""
    network = Network(family)
    api = ControlPlane(folder, network)
    async with contextlib.AsyncExitStack() as stack:
        await api.start(stack)
        await api.add_namespace(NAMESPACE, "restricted")
        await api.run(DEPLOY / "make-secrets", "--namespace", NAMESPACE)
        kubelet = Kubelet(api, network, folder / "pods")
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(tasks.create_task(kubelet.run()).cancel)
        stack.enter_context(
            running(
                folder,
                "kube-controller-manager",
                kubeconfig=api.kubeconfig,
                controllers=_CONTROLLERS,
                leader_elect="false",
                secure_port=0,
            )
        )
        stack.enter_context(
            running(
                folder,
                "kube-proxy",
                kubeconfig=api.kubeconfig,
                proxy_mode="nftables",
                hostname_override=NODE,
                cluster_cidr=network.pods,
                # Anything else would change the whole machine's settings.
                conntrack_max_per_core=0,
                conntrack_tcp_timeout_established=0,
                conntrack_tcp_timeout_close_wait=0,
                oom_score_adj=0,
            )
        )
        stack.enter_context(_dns(folder, network, api))
        yield Cluster(api, network, kubelet)


@contextlib.contextmanager
def _dns(folder, network, api):
    zones = "cluster.local in-addr.arpa ip6.arpa"
    (config := folder / "Corefile").write_text(
        f". {{\n kubernetes {zones} {{\n kubeconfig {api.kubeconfig} it\n }}\n}}\n"
    )
    search = f"{NAMESPACE}.svc.cluster.local svc.cluster.local cluster.local"
    (resolver := folder / "resolv.conf").write_text(
        f"nameserver {network.node}\nsearch {search}\noptions ndots:5\n"
    )
    libc("mount", bytes(resolver), b"/etc/resolv.conf", None, _MS_BIND, None)
    with running(folder, "coredns", conf=config):
        yield


class Cluster:
    def __init__(self, api, network, kubelet):
        self.api, self.network, self.kubelet = api, network, kubelet

    def pods(self, component):
        return [pod for pod in self.kubelet.running if pod.component == component]

    async def secret(self, name):
        return await read_secret(self.api, NAMESPACE, name)

    async def until(self, condition):
        async with asyncio.timeout(ROLLOUT_TIMEOUT):
            while not condition():
                await asyncio.sleep(0.1)

    async def rolled_out(self, *components):
        """Wait until all of their pods are ready, and those that they replace have ended."""
        for component in components:
            await self.api.kubectl("rollout", "status", WORKLOADS[component], f"--timeout={ROLLOUT_TIMEOUT}s")
        await self.until(
            lambda: not any(pod.deleted.is_set() for each in components for pod in self.pods(each))
        )

    async def restart(self, *components):
        before = {pod for component in components for pod in self.pods(component)}
        await self.api.kubectl("rollout", "restart", *(WORKLOADS[component] for component in components))
        await self.rolled_out(*components)
        after = {pod for component in components for pod in self.pods(component)}
        assert len(after) == len(before) and after.isdisjoint(before)

    async def add_pod(self, namespace, *command):
        """Start a pod that is no part of the fleet, with an empty /tmp."""
        await self.api.add_namespace(namespace, "baseline")
        container = {
            "name": "server",
            "image": "system",
            "command": list(map(str, command)),
            "securityContext": {"readOnlyRootFilesystem": True},
            "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "tmp", "emptyDir": {}}],
            "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "shareProcessNamespace": True,
        }
        metadata = {"name": namespace, "labels": {"app.kubernetes.io/component": namespace}}
        await self.api.call(
            "POST", f"/api/v1/namespaces/{namespace}/pods", {"metadata": metadata, "spec": spec}
        )
        await self.until(lambda: any(pod.ready for pod in self.pods(namespace)))
        return self.pods(namespace)[0]
