apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      # vllm-ascend's image is made to run as root. This meets the "baseline" Pod Security Standard.
      securityContext: {runAsNonRoot: false, runAsUser: 0}
      containers:
        - name: server
          command:
            - bash
            - -c
            - >-
              source /usr/local/Ascend/ascend-toolkit/set_env.sh &&
              source /usr/local/Ascend/nnal/atb/set_env.sh &&
              exec vllm serve "$@"
            - vllm
          securityContext:
            readOnlyRootFilesystem: false  # CANN writes into the working folder.
            capabilities: {add: [DAC_OVERRIDE]}  # The devices belong to the driver's own user.
          resources:
            limits: {huawei.com/Ascend910: 1}  # As many as TENSOR_PARALLEL_SIZE.
