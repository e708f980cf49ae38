# Every pod: the image, and what the `restricted` pod security level asks for.
apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # The Service shoal-etcd would otherwise add variables that look like Shoal's settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: main
          image: shoal:local
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
