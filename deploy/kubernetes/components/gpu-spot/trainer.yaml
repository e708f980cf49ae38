apiVersion: batch/v1
kind: Job
metadata:
  name: shoal-trainer
spec:
  template:
    spec:
      containers:
        - name: main
          image: shoal-cuda:local
          env:
            # GKE mounts the driver here, and leaves it to the image to look.
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
      # Each provider has its own label. A node needs to match only one term.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: cloud.google.com/gke-spot, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}
              - matchExpressions:
                  - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
              - matchExpressions:
                  - {key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
        - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
