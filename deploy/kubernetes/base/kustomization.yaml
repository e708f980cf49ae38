apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - etcd.yaml
  - master.yaml
  - pserver.yaml
  - trainer.yaml
  - console.yaml
  - volume.yaml
  - network.yaml

labels:
  - pairs:
      app.kubernetes.io/name: shoal
    includeTemplates: true

configMapGenerator:
  - name: shoal-settings
    literals:
      - SHOAL_ETCD=http://shoal-etcd:2379
      - SHOAL_JOB=job
      - SHOAL_DIR=/shoal/job
      - SHOAL_PSERVERS=2
      - SHOAL_TOKEN_FILE=/etc/shoal/token/token

patches:
  - path: patches/restricted.yaml
    target:
      kind: Job|Deployment|StatefulSet
  - path: patches/member.yaml
    target:
      kind: Job|Deployment
  - path: patches/server.yaml
    target:
      kind: Job
      name: shoal-master|shoal-pserver
