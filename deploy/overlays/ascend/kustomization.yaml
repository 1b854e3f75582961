# One NPU for each worker, from Ascend Device Plugin. Ascend Docker Runtime mounts its devices and its driver.
# Build kvflow-vllm on vllm-ascend's image.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

patches:
  - path: npu.yaml
    target: {name: kvflow-(prefill|decode), kind: Deployment}
