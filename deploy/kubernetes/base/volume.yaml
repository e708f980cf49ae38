# The job's folder and its data. Pods on different nodes write to it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shoal-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
