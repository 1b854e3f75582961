apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvflow-store
spec:
  replicas: 3
  # The default policy, OrderedReady, also removes nodes one at a time, so each drains into those that stay.
  selector:
    matchLabels: {app.kubernetes.io/component: store}
  template:
    metadata:
      labels: {app.kubernetes.io/component: store}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      terminationGracePeriodSeconds: 150
      containers:
        - name: server
          image: kvflow
          command: [kvflow, store]
          args:
            - --registry=$(REGISTRY)
            - --listen=[$(POD_IP)]:26000
            - --metrics-port=9400
            - --capacity=$(CAPACITY)
            - --disk=/var/lib/kvflow/store
            - --disk-capacity=$(DISK_CAPACITY)
            - --drain-timeout=120
          envFrom:
            - configMapRef: {name: kvflow-store}
          ports:
            - {name: kvflow, containerPort: 26000}
            - {name: metrics, containerPort: 9400}
          readinessProbe:  # It has read its disk, is listed, and has caught up with the other nodes.
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:  # Not /health, since a restart does not bring etcd back.
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:  # CAPACITY, and room for the index.
            requests: {cpu: "4", memory: 18Gi}
            limits: {memory: 18Gi}
          volumeMounts:
            - {name: disk, mountPath: /var/lib/kvflow}
  volumeClaimTemplates:
    - metadata:
        name: disk
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}  # DISK_CAPACITY, and room for the file system.
