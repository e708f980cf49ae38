# The kubelet's gRPC probe cannot show a client certificate.
apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          startupProbe:
            grpc: null
            exec:
              command: [shoal, health]
            timeoutSeconds: 10
          livenessProbe:
            grpc: null
            exec:
              command: [shoal, health]
