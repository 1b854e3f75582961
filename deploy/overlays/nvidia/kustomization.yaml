# One GPU for each worker, from NVIDIA's device plugin. Build kvflow-vllm on vllm/vllm-openai.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

patches:
  - path: gpu.yaml
    target: {name: kvflow-(prefill|decode), kind: Deployment}
