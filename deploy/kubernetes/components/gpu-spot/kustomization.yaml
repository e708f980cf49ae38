# A GPU for each trainer, on spot nodes. The other roles stay off them: a lost trainer costs one
# batch, and a lost shard the work since its checkpoint.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: trainer.yaml
  - path: others.yaml
    target:
      labelSelector: app.kubernetes.io/name=shoal,app.kubernetes.io/component!=trainer
      kind: Job|Deployment|StatefulSet
