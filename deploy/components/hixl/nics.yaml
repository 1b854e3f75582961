apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: server
          volumeMounts:
            - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}
      volumes:
        # The NICs' addresses. Only the "privileged" Pod Security Standard allows a host's file.
        - name: hccn
          hostPath: {path: /etc/hccn.conf, type: File}
