apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          resources:
            limits: {nvidia.com/gpu: 1}  # As many as TENSOR_PARALLEL_SIZE.
