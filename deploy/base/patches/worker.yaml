# What prefill and decode have in common, which is all but their role.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 5  # The proxies check a new worker every 2 s, and must have it before an old one goes.
  progressDeadlineSeconds: 2400
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 330
      containers:
        - name: server
          image: kvflow-vllm
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --host=$(POD_IP)
            - --port=8000
            - --tensor-parallel-size=$(TENSOR_PARALLEL_SIZE)
            - --enable-prompt-tokens-details
            - --disable-uvicorn-access-log
            # After SIGTERM it finishes its requests, and prefill waits until decode has fetched their KV.
            - --shutdown-timeout=300
            - |-
              --kv-transfer-config={
                "kv_connector": "KVFlowConnector",
                "kv_connector_module_path": "kvflow.integrations.vllm",
                "kv_role": "$(KV_ROLE)",
                "kv_load_failure_policy": "recompute",
                "kv_connector_extra_config": {
                  "listen": "[$(POD_IP)]:26000",
                  "transports": "$(TRANSPORTS)",
                  "registry": "$(REGISTRY)",
                  "announce": "http://[$(POD_IP)]:8000",
                  "store": true,
                  "replicas": $(STORE_REPLICAS)
                }
              }
          envFrom:
            - configMapRef: {name: kvflow-workers}
          env:
            - name: VLLM_HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: kvflow-keys, key: worker-api-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: huggingface, key: token, optional: true}}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}  # torch needs a name, and not every image has one for the uid.
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once the model is loaded and the connector has started. That may take 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "8", memory: 48Gi, ephemeral-storage: 40Gi}  # The last is for the weights.
          volumeMounts:
            - {name: home, mountPath: /home/vllm}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: home, emptyDir: {}}  # Downloaded weights and compiled kernels.
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}  # The default of 64 MiB is too little for vLLM's workers.
