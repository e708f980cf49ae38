# Masters and shards. They need no Service: each writes its pod's address to etcd.
apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - {name: SHOAL_LISTEN, value: "0.0.0.0:7070"}
            - {name: SHOAL_METRICS, value: "0.0.0.0:9090"}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: metrics, containerPort: 9090}
          # Long enough to compile the kernels, on a CPU that the image has none for.
          startupProbe:
            grpc: {port: 7070}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          # Patient, because killing a shard that is only busy costs the work since its checkpoint.
          livenessProbe:
            grpc: {port: 7070}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
