# RDMA for workers and store nodes, from the RDMA shared device plugin. Its payloads are not encrypted.
#
# The container runtime must lift its limit on locked memory: LimitMEMLOCK=infinity in its systemd unit.
# The capability IPC_LOCK would not do, since Kubernetes gives none to a user other than root.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: device.yaml
    target: {name: kvflow-(prefill|decode|store), kind: Deployment|StatefulSet}
