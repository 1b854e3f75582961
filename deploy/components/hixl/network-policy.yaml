# HIXL listens on a free port, so the workers are open to each other on all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvflow-hixl
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kvflow}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvflow}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
