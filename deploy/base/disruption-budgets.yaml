# Draining a Kubernetes node takes one pod of each component at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvflow-prefill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvflow-decode
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvflow-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvflow-store
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: store}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvflow-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: etcd}
