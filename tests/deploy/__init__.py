"""The image, the compose file and the Kubernetes manifests, without a container engine."""
