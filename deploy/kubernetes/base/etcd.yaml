# One member is enough: training goes on while etcd is away, and the checkpoints are not in it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shoal-etcd
  labels:
    app.kubernetes.io/component: etcd
spec:
  serviceName: shoal-etcd
  # With the default, a pod that never became ready, say for a wrong image, blocks its own repair.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: shoal
      app.kubernetes.io/component: etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/component: etcd
    spec:
      containers:
        - name: main
          args: [etcd]
          env:
            - {name: ETCD_DATA_DIR, value: /var/lib/etcd/data}
            - {name: ETCD_LISTEN_CLIENT_URLS, value: "http://0.0.0.0:2379"}
            - {name: ETCD_ADVERTISE_CLIENT_URLS, value: "http://shoal-etcd:2379"}
            # For the probes, which have no client certificate. It serves no keys.
            - {name: ETCD_LISTEN_METRICS_URLS, value: "http://0.0.0.0:2381"}
            - {name: ETCD_AUTO_COMPACTION_MODE, value: periodic}
            - {name: ETCD_AUTO_COMPACTION_RETENTION, value: 1h}
          ports:
            - {name: client, containerPort: 2379}
            - {name: health, containerPort: 2381}
          # Not /health, which fails on a full quota: etcd must stay reachable to be repaired.
          startupProbe:
            tcpSocket: {port: health}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /metrics, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 4Gi
---
# Not headless: the address stays the same when the pod is replaced.
apiVersion: v1
kind: Service
metadata:
  name: shoal-etcd
  labels:
    app.kubernetes.io/component: etcd
spec:
  selector:
    app.kubernetes.io/name: shoal
    app.kubernetes.io/component: etcd
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-etcd
  labels:
    app.kubernetes.io/component: etcd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shoal
      app.kubernetes.io/component: etcd
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shoal
      ports:
        - port: 2379
