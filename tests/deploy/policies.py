"""NetworkPolicies, enforced with nftables on what the node forwards. The node itself is always let in."""

import subprocess


def enforce(policies, pods):
    rules = ["ct state established,related accept"]
    for pod in pods:
        family = "ip6" if pod.host.version == 6 else "ip"
        selecting = [
            each for each in policies if _is_peer(pod, {"podSelector": each["spec"]["podSelector"]}, each)
        ]
        for policy in selecting:
            assert policy["spec"]["policyTypes"] == ["Ingress"]
            for rule in policy["spec"]["ingress"]:
                sources = [
                    str(other.host)
                    for other in pods
                    if "from" not in rule or any(_is_peer(other, peer, policy) for peer in rule["from"])
                ]
                if sources and (ports := _ports(rule, pod)):
                    rules.append(
                        f"{family} daddr {pod.host} {family} saddr {{ {', '.join(sources)} }} "
                        f"tcp dport {{ {', '.join(ports)} }} accept"
                    )
        if selecting:
            rules.append(f"{family} daddr {pod.host} meta l4proto tcp reject with tcp reset")
    script = [
        "add table inet policies",
        "add chain inet policies forward { type filter hook forward priority 0; }",
        "flush chain inet policies forward",
        *(f"add rule inet policies forward {rule}" for rule in rules),
    ]
    subprocess.run(["nft", "-f", "-"], input="\n".join(script) + "\n", text=True, check=True)


def _is_peer(pod, peer, policy):
    assert peer.keys() <= {"namespaceSelector", "podSelector"}
    own = {"matchLabels": {"kubernetes.io/metadata.name": policy["metadata"]["namespace"]}}
    return _selects(
        peer.get("namespaceSelector", own), {"kubernetes.io/metadata.name": pod.namespace}
    ) and _selects(peer.get("podSelector", {}), pod.labels)


def _selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def _ports(rule, pod):
    """A name stands for the pod's own port of that name, if it has one."""
    named = [each for each in rule["ports"] if isinstance(each["port"], str)]
    return [
        *(str(pod.ports[each["port"]]) for each in named if each["port"] in pod.ports),
        *(
            f"{each['port']}-{each['endPort']}" if "endPort" in each else str(each["port"])
            for each in rule["ports"]
            if each not in named
        ),
    ]
