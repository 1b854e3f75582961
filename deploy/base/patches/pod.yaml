# What every pod has. It meets the "restricted" Pod Security Standard.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # Otherwise a Service named "vllm" sets VLLM_PORT, and one named "etcd" sets variables that etcd reads.
      enableServiceLinks: false
      # The server is then not pid 1, which ignores a SIGTERM that comes before its handler is installed.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000  # vLLM's image is prepared for this user and group.
        runAsGroup: 0
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kvflow}
          matchLabelKeys: [app.kubernetes.io/component]
      containers:
        - name: server
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
