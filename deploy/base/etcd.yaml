# The registry. Whoever can write to it can announce a worker, and be sent prompts, so it asks for a certificate.
apiVersion: v1
kind: Service
metadata:
  name: kvflow-etcd
spec:
  selector: {app.kubernetes.io/component: etcd}
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: v1
kind: Service
metadata:
  name: kvflow-etcd-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # No member is ready until it has found another.
  selector: {app.kubernetes.io/component: etcd}
  ports:
    - {name: peer, port: 2380, targetPort: peer}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvflow-etcd
spec:
  replicas: 3  # As in --initial-cluster.
  serviceName: kvflow-etcd-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/component: etcd}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "2381"}
    spec:
      containers:
        - name: server
          image: registry.k8s.io/etcd:3.6.5-0
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --auto-compaction-retention=1h
            - --listen-metrics-urls=http://0.0.0.0:2381  # In Go, this wildcard is IPv6 too.
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://$(POD_NAME).kvflow-etcd-peers:2379
            - --client-cert-auth
            - --trusted-ca-file=/run/secrets/etcd/ca.crt
            - --cert-file=/run/secrets/etcd/tls.crt
            - --key-file=/run/secrets/etcd/tls.key
            - --listen-peer-urls=https://0.0.0.0:2380
            - --initial-advertise-peer-urls=https://$(POD_NAME).kvflow-etcd-peers:2380
            - "--initial-cluster=\
              kvflow-etcd-0=https://kvflow-etcd-0.kvflow-etcd-peers:2380,\
              kvflow-etcd-1=https://kvflow-etcd-1.kvflow-etcd-peers:2380,\
              kvflow-etcd-2=https://kvflow-etcd-2.kvflow-etcd-peers:2380"
            - --peer-client-cert-auth
            - --peer-trusted-ca-file=/run/secrets/etcd/ca.crt
            - --peer-cert-file=/run/secrets/etcd/tls.crt
            - --peer-key-file=/run/secrets/etcd/tls.key
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          readinessProbe:  # It has a leader, and a read through the quorum works.
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: 200m, memory: 512Mi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: etcd-server, mountPath: /run/secrets/etcd, readOnly: true}
      volumes:
        - name: etcd-server
          secret: {secretName: kvflow-etcd-server, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
