apiVersion: v1
kind: Service
metadata:
  name: kvflow-proxy
spec:
  selector: {app.kubernetes.io/component: proxy}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvflow-proxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2400  # At the first start it is not ready until the workers are.
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/component: proxy}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      terminationGracePeriodSeconds: 330
      containers:
        - name: server
          image: kvflow
          command: [kvflow, proxy]
          args:
            - "--host=::"
            - --port=8000
            - --registry=$(REGISTRY)
            - --metrics-port=[$(POD_IP)]:9400
            - --access-log=-
            # A worker that drains refuses requests, and several may drain at once.
            - --max-retries=6
            # The Service goes on sending requests for a moment after SIGTERM, and so do open connections.
            - --drain-quiet=5
            - --drain-timeout=300
          env:
            - name: KVFLOW_API_KEY
              valueFrom: {secretKeyRef: {name: kvflow-keys, key: api-key}}
            - name: OPENAI_API_KEY
              valueFrom: {secretKeyRef: {name: kvflow-keys, key: worker-api-key}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9400}
          readinessProbe:  # It has a healthy prefill and a healthy decode worker with the same weights.
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 8Gi}  # Bodies may take 2 GiB, and are held about three times over.
