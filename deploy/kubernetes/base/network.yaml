# What is not named here or in etcd.yaml cannot come in. The way out is open, for data at URLs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-closed
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shoal
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-servers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shoal
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [master, pserver]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shoal
      ports:
        - port: 7070
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 9090
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-tcp-lane
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shoal
      app.kubernetes.io/component: pserver
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shoal
      ports:
        - port: 7071
