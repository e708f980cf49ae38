# An etcd that you already run, with TLS and a password from the Secret shoal-etcd.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: shoal-settings
    behavior: merge
    literals:
      - SHOAL_ETCD=https://etcd.example.com:2379
      - SHOAL_ETCD_CA=/etc/shoal/etcd/ca.crt
      - SHOAL_ETCD_USER=shoal
      - SHOAL_ETCD_PASSWORD_FILE=/etc/shoal/etcd/password
      # Empty means unset. The tls component, listed before this one, sets them for its own etcd.
      - SHOAL_ETCD_CERT=
      - SHOAL_ETCD_KEY=

patches:
  - target:
      labelSelector: app.kubernetes.io/name=shoal,app.kubernetes.io/component=etcd
    patch: |
      $patch: delete
      apiVersion: v1
      kind: Any
      metadata:
        name: any
  - path: secret-volume.yaml
    target:
      kind: Job|Deployment
      labelSelector: app.kubernetes.io/name=shoal
