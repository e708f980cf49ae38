# The job's folder and data are in a bucket, with credentials from the Secret shoal-bucket.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: shoal-settings
    behavior: merge
    literals:
      - SHOAL_DIR=s3://shoal/job
      - AWS_SHARED_CREDENTIALS_FILE=/etc/shoal/bucket/credentials

patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: shoal-shared
  - path: volumes.yaml
    target:
      kind: Job|Deployment
      labelSelector: app.kubernetes.io/name=shoal
  - patch: |
      apiVersion: batch/v1
      kind: Job
      metadata:
        name: shoal-trainer
      spec:
        template:
          spec:
            containers:
              - name: main
                args: [shoal, trainer, /opt/shoal/examples/digits.py, --data, "s3://shoal/digits"]
