# Add these to the configuration of a Prometheus in the namespace "monitoring", which may list pods.
rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: kvflow
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: app.kubernetes.io/name=kvflow}
    relabel_configs:
      # Each of a pod's ports is a target. vLLM has its metrics on the port of its API.
      - source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_component
          - __meta_kubernetes_pod_container_port_name
        regex: .*;metrics|(prefill|decode);http
        action: keep
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], target_label: component}
