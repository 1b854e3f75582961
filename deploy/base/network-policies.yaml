# Who may connect to the fleet's pods. Anything else is refused, also the ports that vLLM opens for its own
# processes, which have no password. Connections out of the pods are not limited.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvflow-metrics
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kvflow}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}, {port: http}]  # vLLM has its metrics on the port of its API.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvflow-proxy
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: proxy}
  ingress:
    - ports: [{port: http}]  # From anywhere, since it asks for the API key.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvflow-decode
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: decode}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: proxy}
      ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvflow-prefill
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: prefill}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: proxy}
      ports: [{port: http}]
    # Decode fetches KV, and the proxy declines what nobody will fetch. Each of vLLM's workers takes a port.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: decode}
        - podSelector:
            matchLabels: {app.kubernetes.io/component: proxy}
      ports: [{port: 26000, endPort: 26063}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvflow-store
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: store}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvflow}
      ports: [{port: kvflow}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvflow-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: etcd}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvflow}
      ports: [{port: client}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: etcd}
      ports: [{port: peer}]
