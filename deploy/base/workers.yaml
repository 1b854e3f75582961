# vLLM servers. patches/worker.yaml has the rest. They announce themselves in etcd, so they need no Service.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvflow-prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
    spec:
      containers:
        - name: server
          env:
            - {name: KV_ROLE, value: kv_producer}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvflow-decode
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
    spec:
      containers:
        - name: server
          env:
            - {name: KV_ROLE, value: kv_consumer}
