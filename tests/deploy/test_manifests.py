"""A real kube-apiserver accepts every overlay, and the example in the docs."""

import contextlib
import re
import shutil

import pytest
import pytest_asyncio

from .containers import read_secret
from .control_plane import NAMESPACE, ControlPlane
from .daemons import CommandFailed
from .network import Network
from .paths import DEPLOY, ROOT

pytestmark = [pytest.mark.timeout(300), pytest.mark.asyncio(loop_scope="module")]

GPU, NPU, RDMA = "nvidia.com/gpu", "huawei.com/Ascend910", "rdma/hca_shared_devices_a"
# The strictest Pod Security Standard that each meets, and the devices of a worker and of a store node.
OVERLAYS = {
    "nvidia": ("restricted", {GPU}, set()),
    "nvidia-rdma": ("restricted", {GPU, RDMA}, {RDMA}),
    "ascend": ("baseline", {NPU}, set()),
    "ascend-hixl": ("privileged", {NPU}, set()),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(tmp_path_factory):
    async with contextlib.AsyncExitStack() as stack:
        made = ControlPlane(tmp_path_factory.mktemp("api"), Network("IPv4"))
        await made.start(stack)
        yield made


def templates_in(objects):
    return {
        each["metadata"]["name"].removeprefix("kvflow-"): each["spec"]["template"]
        for each in objects
        if each["kind"] in ("Deployment", "StatefulSet")
    }


def devices_of(template):
    return {name for name in template["spec"]["containers"][0]["resources"].get("limits", ()) if "/" in name}


@pytest.mark.parametrize("overlay", sorted(path.name for path in DEPLOY.glob("overlays/*")))
async def test_an_overlay_is_accepted_with_its_devices(api, overlay):
    standard, of_workers, of_store = OVERLAYS[overlay]
    await api.add_namespace(overlay, standard)
    objects = await api.apply(DEPLOY / "overlays" / overlay, overlay)
    templates = templates_in(objects)
    expected = {"prefill": of_workers, "decode": of_workers, "store": of_store, "proxy": set(), "etcd": set()}
    assert {name: devices_of(template) for name, template in templates.items()} == expected
    budgets = [
        each["spec"]["selector"]["matchLabels"] for each in objects if each["kind"] == "PodDisruptionBudget"
    ]
    for template in templates.values():
        assert budgets.count(template["metadata"]["labels"]) == 1
        await api.call("POST", f"/api/v1/namespaces/{overlay}/pods?dryRun=All", pod_of(template))


def pod_of(template):
    """Some rules apply only to pods. A StatefulSet's controller would add the volumes of its claims."""
    volumes = template["spec"].get("volumes", [])
    mounted = {mount["name"] for mount in template["spec"]["containers"][0]["volumeMounts"]}
    claims = [
        {"name": name, "persistentVolumeClaim": {"claimName": name}}
        for name in mounted - {volume["name"] for volume in volumes}
    ]
    return {
        "metadata": template["metadata"] | {"name": "pod"},
        "spec": template["spec"] | {"volumes": volumes + claims},
    }


async def test_the_example_in_the_docs_is_accepted(api, tmp_path):
    [example] = re.findall(r"^```yaml\n(.*?)^```", (ROOT / "docs/kubernetes.md").read_text(), re.M | re.S)
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy").parent / "fleet"
    folder.mkdir()
    (folder / "kustomization.yaml").write_text(example)
    await api.add_namespace(NAMESPACE, "restricted")
    templates = templates_in(await api.apply(folder))
    images = {name: template["spec"]["containers"][0]["image"] for name, template in templates.items()}
    assert images["store"] == images["proxy"] == "registry.example.com/kvflow:0.1.0"
    assert images["prefill"] == images["decode"] == "registry.example.com/kvflow-vllm:0.1.0"


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("shareProcessNamespace:", "shareProcessNamespaces:", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ],
)
async def test_a_mistake_would_be_noticed(api, tmp_path, right, wrong, complaint):
    base = shutil.copytree(DEPLOY / "base", tmp_path / "base")
    (base / "patches/pod.yaml").write_text((base / "patches/pod.yaml").read_text().replace(right, wrong))
    await api.add_namespace(namespace := complaint.lower().replace(" ", "-"), "restricted")
    with pytest.raises(CommandFailed, match=complaint):
        await api.apply(base, namespace)


async def test_secrets_are_random_and_never_replaced(api):
    async def made_in(namespace):
        await api.run(DEPLOY / "make-secrets", "--namespace", namespace)
        return await held_in(namespace)

    async def held_in(namespace):
        return await read_secret(api, namespace, "kvflow-secret") | await read_secret(
            api, namespace, "kvflow-keys"
        )

    for namespace in ("first", "second"):
        await api.add_namespace(namespace, "restricted")
    first, second = await made_in("first"), await made_in("second")
    assert len({*first.values(), *second.values()}) == 6 and {len(each) for each in first.values()} == {64}
    with pytest.raises(CommandFailed, match="nothing was changed"):
        await made_in("first")
    assert await held_in("first") == first
