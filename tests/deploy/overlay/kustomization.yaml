# What must differ on a small machine with no accelerator: the model, the sizes, and vLLM's settings for the CPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../../deploy/base

replicas:
  - {name: kvflow-prefill, count: 1}
  - {name: kvflow-decode, count: 1}

configMapGenerator:
  - name: kvflow-workers
    behavior: merge
    literals:
      - MODEL=/model
      - GLOO_SOCKET_IFNAME=lo
      - OMP_NUM_THREADS=1
      - TORCHDYNAMO_DISABLE=1
      - VLLM_CPU_OMP_THREADS_BIND=nobind
      - VLLM_NO_USAGE_STATS=1
  - name: kvflow-store
    behavior: merge
    literals:
      - CAPACITY=32MiB
      - DISK_CAPACITY=2GiB

patches:
  - target: {name: kvflow-(prefill|decode), kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --dtype=float32}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enforce-eager}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-model-len=512}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-num-seqs=8}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --block-size=32}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-cache-memory-bytes=33554432}
