# kubectl apply -k deploy/kubernetes
# The base has a folder of its own because kustomize refuses an overlay inside its base.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
