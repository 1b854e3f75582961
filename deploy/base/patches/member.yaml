# What every member of the registry has: its own address, the shared secret, and a certificate for etcd.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: server
          env:
            - name: POD_IP  # Write it in brackets before a port. kvflow takes them around IPv4 too.
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: REGISTRY
              valueFrom: {configMapKeyRef: {name: kvflow-registry, key: REGISTRY}}
            - name: KVFLOW_SECRET_FILE
              value: /run/secrets/kvflow/secret
          volumeMounts:
            # A whole folder, since Kubernetes never updates a file that is mounted by subPath.
            - {name: secret, mountPath: /run/secrets/kvflow, readOnly: true}
            - {name: etcd-client, mountPath: /run/secrets/etcd, readOnly: true}
      volumes:
        - name: secret
          secret: {secretName: kvflow-secret, defaultMode: 0440}
        - name: etcd-client
          secret: {secretName: kvflow-etcd-client, defaultMode: 0440}
