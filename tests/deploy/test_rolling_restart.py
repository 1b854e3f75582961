"""The manifests' own commands, variables and probes, through `kubectl rollout restart` under load."""

import asyncio
import contextlib
import json
import re
import secrets
import socket
import ssl

import aiohttp
import pytest

from kvflow.control.address import Address

from . import monitoring
from .cluster import WORKLOADS, cluster_in
from .control_plane import NAMESPACE, Refused
from .daemons import run
from .load import VALUE_NBYTES, repeating, requests_to, values_in
from .network import path_of
from .paths import HERE

pytestmark = pytest.mark.timeout(1500)

OVERLAY = HERE / "overlay"
STORE_NBYTES = 3 * 32 << 20
COMMON = {("proxy", 8000)}
MEMBER = COMMON | {("store", 26000), ("etcd", 2379)}
# What a pod of each kind may connect to.
OPEN_TO = {
    "stranger": COMMON,
    "monitoring": COMMON
    | {("proxy", 9400), ("store", 9400), ("etcd", 2381), ("prefill", 8000), ("decode", 8000)},
    "proxy": MEMBER | {("prefill", 8000), ("prefill", 26000), ("decode", 8000)},
    "decode": MEMBER | {("prefill", 26000)},
    "prefill": MEMBER,
    "store": MEMBER,
    "etcd": MEMBER | {("etcd", 2380)},
}


@pytest.mark.parametrize("family", ["IPv4", pytest.param("IPv6", marks=pytest.mark.heavy)])
async def test_a_rolling_restart_of_every_pod_loses_no_request_and_no_value(family, tmp_path):
    async with cluster_in(tmp_path, family) as cluster, contextlib.AsyncExitStack() as stack:
        prometheus = await monitoring.Prometheus.start(cluster)
        with cluster.kubelet.pulling("kvflow-vllm"):
            await cluster.api.apply(OVERLAY)
            await check_a_proxy_with_no_workers(cluster, prometheus)
        await cluster.rolled_out(*WORKLOADS)
        await check_the_network_policies(cluster)
        await check_that_callers_need_credentials(cluster)

        requests = await stack.enter_async_context(requests_to(cluster))
        values = await stack.enter_async_context(values_in(cluster))
        # More than the nodes' memory, so that some lie on a disk alone.
        for _ in range(12):
            await values.add(STORE_NBYTES // VALUE_NBYTES // 8, replicas=1, watch=False)
            await until_written(cluster)
        await values.add(100, replicas=1, watch=True)
        await values.add(100, replicas=2, watch=True)
        async with repeating(*requests.steps, *values.steps):
            await rotate_the_secret(cluster)
            await asyncio.gather(cluster.restart("prefill", "decode", "proxy"), restart_the_store(cluster))
        await values.read(values.stored)

        assert (requests.lost, values.lost) == ([], {})
        assert requests.answered >= 30
        handed_over = await check_that_kv_moved(prometheus, requests.answered)
        selectors = await check_the_metrics(cluster, prometheus)
        print(
            f"{len(cluster.kubelet.ended)} pods stopped; "
            f"{requests.answered} answers, {handed_over:.0f} hand-offs; "
            f"{len(values.stored)} values, {values.reads} reads; {len(selectors)} selectors"
        )


@pytest.mark.heavy
async def test_each_drain_is_needed(tmp_path):
    """With the drains taken out, the same load shows a loss in each component's restart."""
    flags = {"decode": "--shutdown-timeout=0", "proxy": "--drain-quiet=0", "store": "--drain-timeout=0"}
    patches = [
        {
            "target": {"name": f"kvflow-{component}", "kind": "Deployment|StatefulSet"},
            "patch": json.dumps(
                [{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": flag}]
            ),
        }
        for component, flag in flags.items()
    ]
    (overlay := tmp_path / "overlay").mkdir()
    (overlay / "base").symlink_to(OVERLAY)
    (overlay / "kustomization.yaml").write_text(json.dumps({"resources": ["base"], "patches": patches}))
    async with cluster_in(tmp_path, "IPv4") as cluster:
        await cluster.api.apply(overlay)
        await cluster.rolled_out(*WORKLOADS)
        for component in flags:
            async with requests_to(cluster) as requests, values_in(cluster) as values:
                load = values if component == "store" else requests
                if load is values:
                    await values.add(100, replicas=1, watch=True)
                # The proxy retries all but a stream that has begun, so there must always be one.
                requests.steps, requests.share_of_streams = requests.steps * 2, 1
                async with repeating(*load.steps):
                    await cluster.restart(component)
            print(f"{component} with {flags[component]} lost {len(load.lost)}: {next(iter(load.lost), None)}")
            assert load.lost


async def restart_the_store(cluster):
    """Not beside etcd: while that restarts, a client may hear of a new node late, and miss its values."""
    await check_the_disruption_budget(cluster)
    await cluster.restart("etcd")
    await cluster.restart("store")


async def rotate_the_secret(cluster):
    """A pod that starts from now on has only the new secret, and must link with the old pods."""
    old, new = (await cluster.secret("kvflow-secret"))["secret"], secrets.token_hex()
    for lines in ([old, new], [new, old], [new]):
        patch = json.dumps({"stringData": {"secret": "\n".join(lines)}})
        await cluster.api.kubectl("patch", "secret", "kvflow-secret", "--patch", patch)
        await cluster.kubelet.update_secrets()


async def get(url, **options):
    async with aiohttp.request("GET", url, **options) as reply:
        return reply.status, await reply.text()


async def until_written(cluster):
    """A value that is evicted before it has reached the disk is lost, and by no restart's fault."""
    for pod in cluster.pods("store"):
        url = cluster.network.url(pod.host, pod.ports["metrics"])
        while not re.search(r"(?m)^kvflow_node_disk_unwritten_bytes\S* 0.0$", (await get(url))[1]):
            await asyncio.sleep(0.02)


async def check_a_proxy_with_no_workers(cluster, prometheus):
    """It is not ready, and its alert is pending. The 503 also gives the metrics a failure to count."""
    await cluster.until(lambda: cluster.pods("proxy"))
    pod = cluster.pods("proxy")[0]
    await prometheus.until(f'ALERTS{{alertname="KVFlowProxyLacksWorkers", pod="{pod.name}"}}')
    await cluster.until(lambda: "http://" in pod.log.read_text())
    async with requests_to(cluster, cluster.network.url(pod.host, 8000)) as requests:
        await requests.ask()
    assert "no_healthy_worker" in requests.lost[0] and not pod.ready


async def check_the_network_policies(cluster):
    """Try every port that a pod listens on, from a pod of each kind."""

    def connects(source, target, port):
        with cluster.network.entered(source.network_namespace), socket.socket(family) as sock:
            sock.settimeout(20)
            return sock.connect_ex((str(target.host), port)) == 0

    family = socket.AF_INET6 if cluster.network.node.version == 6 else socket.AF_INET
    await cluster.add_pod("stranger", "sleep", "infinity")
    listening = []
    for target in (cluster.pods(component)[0] for component in WORKLOADS):
        table = await run("nsenter", f"--net={path_of(target.network_namespace)}", "ss", "-Hltn")
        listening += [(target, int(line.split()[3].rpartition(":")[2])) for line in table.splitlines()]
    assert {(target.component, port) for target, port in listening} > set().union(*OPEN_TO.values())
    for kind, expected in OPEN_TO.items():
        source = cluster.pods(kind)[-1]
        others = [(target, port) for target, port in listening if target is not source]
        reached = {(target.component, port) for target, port in others if connects(source, target, port)}
        assert reached == expected, kind


async def check_that_callers_need_credentials(cluster):
    for component in ("proxy", "prefill", "decode"):
        url = cluster.network.url(cluster.pods(component)[0].host, 8000)
        assert (await get(f"{url}/v1/models"))[0] == 401
    authority = ssl.create_default_context(cadata=(await cluster.secret("kvflow-etcd-client"))["ca.crt"])
    with pytest.raises(aiohttp.ClientError) as refusal:
        await get("https://kvflow-etcd:2379/version", ssl=authority)
    assert not isinstance(refusal.value, aiohttp.ClientConnectorError)  # It was etcd that hung up.


async def check_the_disruption_budget(cluster):
    """Evict as `kubectl drain` does. A second store node may go only once the first is back."""

    async def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        await cluster.api.call("POST", f"{pod.path}/eviction", eviction)

    first, second, _ = cluster.pods("store")
    await evict(first)
    with pytest.raises(Refused, match="disruption budget"):
        await evict(second)
    await cluster.until(lambda: first in cluster.kubelet.ended)
    await cluster.until(lambda: sum(pod.ready for pod in cluster.pods("store")) == 3)


async def check_that_kv_moved(prometheus, answered):
    """Answers would be right too if decode computed every prompt itself."""
    handed_over = await prometheus.total('vllm:kvflow_transfers_total{kind="handoff_load"}')
    assert handed_over > answered / 2  # The old decode pod's last few are in no scrape.
    assert await prometheus.total('vllm:kvflow_transfer_failures_total{kind=~"handoff.*"}') == 0
    assert await prometheus.total('vllm:kvflow_transfer_bytes_total{kind="store_save"}') > 0
    await prometheus.until('kvflow_node_disk_bytes_total{what="read"} > 0')
    return handed_over


async def check_the_metrics(cluster, prometheus):
    """Each selector of the alerts and the dashboard has matched a live series, and each panel had data."""
    panels = monitoring.panel_queries(NAMESPACE)
    queries = [*panels, *(rule["expr"] for rule in monitoring.rules())]
    selectors = set().union(*map(monitoring.selectors_in, queries))
    assert [each for each in sorted({*selectors, *panels}) if not await prometheus.history(each)] == []
    assert not await prometheus.history("kvflow_no_such_metric")

    scraped = {each["metric"]["instance"] for each in await prometheus.history('up{job="kvflow"} == 1')}
    for component in WORKLOADS:
        pod = next(pod for pod in cluster.kubelet.ended if pod.component == component)
        assert str(Address(str(pod.host), int(pod.annotations["prometheus.io/port"]))) in scraped

    [group] = (await prometheus.call("rules"))["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    return selectors
