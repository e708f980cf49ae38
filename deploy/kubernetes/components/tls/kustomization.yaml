# Mutual TLS between the roles, and toward the base's etcd, from the Secret shoal-tls.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: shoal-settings
    behavior: merge
    literals:
      - SHOAL_TLS_CA=/etc/shoal/tls/ca.crt
      - SHOAL_TLS_CERT=/etc/shoal/tls/tls.crt
      - SHOAL_TLS_KEY=/etc/shoal/tls/tls.key
      - SHOAL_ETCD=https://shoal-etcd:2379
      - SHOAL_ETCD_CA=/etc/shoal/tls/ca.crt
      - SHOAL_ETCD_CERT=/etc/shoal/tls/tls.crt
      - SHOAL_ETCD_KEY=/etc/shoal/tls/tls.key

patches:
  - path: secret-volume.yaml
    target:
      kind: Job|Deployment|StatefulSet
      labelSelector: app.kubernetes.io/name=shoal
  - path: probes.yaml
    target:
      kind: Job
      name: shoal-master|shoal-pserver
  - path: etcd.yaml
