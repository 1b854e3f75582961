apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      annotations:
        # RoCE needs an address of the pod's own on the card. Multus adds it, from the network of this name.
        k8s.v1.cni.cncf.io/networks: rdma
    spec:
      containers:
        - name: server
          resources:
            limits: {rdma/hca_shared_devices_a: 1}  # The name in the plugin's own sample configuration.
