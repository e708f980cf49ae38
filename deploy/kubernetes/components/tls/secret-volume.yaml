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
            - {name: tls, mountPath: /etc/shoal/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: shoal-tls
            defaultMode: 0440
