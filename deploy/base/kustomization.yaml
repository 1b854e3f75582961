# A whole fleet, less its accelerators, which an overlay adds. docs/kubernetes.md describes it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - pairs: {app.kubernetes.io/name: kvflow}
    includeSelectors: true

resources:
  - etcd.yaml
  - store.yaml
  - workers.yaml
  - proxy.yaml
  - disruption-budgets.yaml
  - network-policies.yaml

patches:
  - path: patches/worker.yaml
    target: {name: kvflow-(prefill|decode), kind: Deployment}
  - path: patches/member.yaml
    target: {name: kvflow-(prefill|decode|proxy|store), kind: Deployment|StatefulSet}
  - path: patches/pod.yaml
    target: {kind: Deployment|StatefulSet}

# A change to one of these restarts only the pods that use it.
configMapGenerator:
  - name: kvflow-workers
    literals:
      - MODEL=Qwen/Qwen3-8B
      - TENSOR_PARALLEL_SIZE=1
      - TRANSPORTS=local,rdma,tcp
      - STORE_REPLICAS=2
  - name: kvflow-store
    literals:
      - CAPACITY=16GiB
      - DISK_CAPACITY=180GiB
  - name: kvflow-registry
    literals:
      - REGISTRY=etcds://kvflow-etcd:2379?ca=/run/secrets/etcd/ca.crt&cert=/run/secrets/etcd/tls.crt&key=/run/secrets/etcd/tls.key
