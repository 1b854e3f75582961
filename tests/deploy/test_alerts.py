"""promtool accepts the alert rules. Each fires on its trouble, and none on a healthy fleet."""

import json

import pytest

from . import monitoring
from .daemons import run

PROXY, DECODE, STORE = (
    f'job="kvflow",namespace="n",pod="{name}",component="{name}"' for name in ("proxy", "decode", "store")
)
# In promtool's notation, with a sample each minute for an hour.
ON, OFF, RISING, SELDOM = "1x60", "0x60", "0+1000x60", "0+1x60"

DECODE_IS_READY = f'kvflow_proxy_worker_ready{{{PROXY},role="decode",worker="d"}}'
FAILED_REQUESTS = f'kvflow_proxy_requests_total{{{PROXY},status="503"}}'
FAILED_HANDOFFS = f'vllm:kvflow_transfer_failures_total{{{DECODE},kind="handoff_load"}}'
FAILED_LOOKUPS = f"vllm:kvflow_store_lookup_failures_total{{{DECODE}}}"
IN_TOUCH = f"kvflow_registry_in_touch{{{STORE}}}"
DISK_FAILURES = f'kvflow_node_disk_failures_total{{{STORE},cause="write"}}'
STORE_IS_UP = f"up{{{STORE}}}"

HEALTHY = {
    f"up{{{PROXY}}}": ON,
    STORE_IS_UP: ON,
    f'kvflow_proxy_worker_ready{{{PROXY},role="prefill",worker="p"}}': ON,
    f'kvflow_proxy_worker_ready{{{PROXY},role="prefill",worker="stopped"}}': OFF,
    DECODE_IS_READY: ON,
    f'kvflow_proxy_requests_total{{{PROXY},status="200"}}': RISING,
    f'kvflow_proxy_requests_total{{{PROXY},status="400"}}': RISING,
    FAILED_REQUESTS: SELDOM,
    f'vllm:kvflow_transfers_total{{{DECODE},kind="handoff_load"}}': RISING,
    FAILED_HANDOFFS: SELDOM,
    FAILED_LOOKUPS: OFF,
    IN_TOUCH: ON,
    DISK_FAILURES: OFF,
}
TROUBLES = [
    (None, {}),
    ("KVFlowProxyLacksWorkers", {DECODE_IS_READY: OFF}),
    ("KVFlowProxyLacksWorkers", {DECODE_IS_READY: "1 stale"}),
    ("KVFlowRequestsFail", {FAILED_REQUESTS: "0+50x60"}),
    ("KVFlowHandOffsFail", {FAILED_HANDOFFS: "0+50x60"}),
    ("KVFlowStoreOutOfReach", {FAILED_LOOKUPS: SELDOM}),
    ("KVFlowRegistryOutOfReach", {IN_TOUCH: OFF}),
    ("KVFlowDiskFails", {DISK_FAILURES: "0x40 1x20"}),
    ("KVFlowPodDown", {STORE_IS_UP: OFF}),
]


async def test_the_rules_are_valid_and_each_has_a_case_here():
    await run("promtool", "check", "rules", "--lint-fatal", monitoring.FILES / "alerts.yaml")
    assert {rule["alert"] for rule in monitoring.rules()} == {alert for alert, _ in TROUBLES if alert}


@pytest.mark.parametrize(("alert", "changes"), TROUBLES)
async def test_only_the_alert_for_a_trouble_fires(alert, changes, tmp_path):
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "45m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (path := tmp_path / "case.yaml").write_text(
        json.dumps({"rule_files": [str(monitoring.FILES / "alerts.yaml")], "tests": [case]})
    )
    assert "SUCCESS" in await run("promtool", "test", "rules", path)


def test_every_metric_in_a_query_is_found_for_the_live_check():
    query = 'sum by (le) (rate(a:b_total{c=~"5.."}[5m])) / d unless on (e, f) (g{h="i"} > 0.5)'
    assert monitoring.selectors_in(query) == {'a:b_total{c=~"5.."}', "d", 'g{h="i"}'}
