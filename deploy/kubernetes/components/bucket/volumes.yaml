apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          volumeMounts:
            - {mountPath: /shoal, $patch: delete}
            - {name: bucket, mountPath: /etc/shoal/bucket, readOnly: true}
      volumes:
        - {name: shared, $patch: delete}
        - name: bucket
          secret:
            secretName: shoal-bucket
            defaultMode: 0440
