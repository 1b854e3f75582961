# Hand-offs over the NPUs' own NICs. HIXL authenticates nobody and encrypts nothing: see docs/ascend.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - network-policy.yaml

patches:
  - path: nics.yaml
    target: {name: kvflow-(prefill|decode), kind: Deployment}

configMapGenerator:
  - name: kvflow-workers
    behavior: merge
    literals:
      - TRANSPORTS=local,hixl,rdma,tcp
