# They expect the labels that prometheus.yaml gives: job, namespace, pod and component.
groups:
  - name: kvflow
    rules:
      - alert: KVFlowProxyLacksWorkers
        expr: |
          up{job="kvflow", component="proxy"} == 1
            unless on (namespace, pod) (
              kvflow_proxy_worker_ready{role="prefill"} == 1
                and on (namespace, pod) kvflow_proxy_worker_ready{role="decode"} == 1
            )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} has no healthy prefill worker, or no healthy decode worker."

      - alert: KVFlowRequestsFail
        expr: |
          sum by (namespace) (rate(kvflow_proxy_requests_total{status=~"5.."}[5m]))
            / sum by (namespace) (rate(kvflow_proxy_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The proxies' logs have the causes."

      - alert: KVFlowHandOffsFail
        expr: |
          sum by (namespace) (rate(vllm:kvflow_transfer_failures_total{kind="handoff_load"}[5m]))
            / sum by (namespace) (rate(vllm:kvflow_transfers_total{kind="handoff_load"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of hand-offs fail, so decode computes those prompts again."

      - alert: KVFlowStoreOutOfReach
        expr: sum by (namespace, pod) (rate(vllm:kvflow_store_lookup_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} reaches no store node, so it reuses no other worker's prefixes."

      - alert: KVFlowRegistryOutOfReach
        expr: min by (namespace, pod) (kvflow_registry_in_touch) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} does not reach etcd. The fleet goes on serving, but cannot take new pods."

      - alert: KVFlowDiskFails
        expr: sum by (namespace, pod, cause) (increase(kvflow_node_disk_failures_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.pod }} has had a {{ $labels.cause }} failure."

      - alert: KVFlowPodDown
        expr: min by (namespace, pod) (up{job="kvflow"}) == 0
        for: 30m  # A worker may take that long to load its model.
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has not answered a scrape for 30 minutes."
