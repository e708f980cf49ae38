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
            - {name: etcd, mountPath: /etc/shoal/etcd, readOnly: true}
      volumes:
        - name: etcd
          secret:
            secretName: shoal-etcd
            defaultMode: 0440
