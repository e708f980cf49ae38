apiVersion: batch/v1
kind: Job
metadata:
  name: shoal-master
  labels:
    app.kubernetes.io/component: master
spec:
  # No `completions`: then this can change while the job runs, and exit status 0 ends the Job.
  # One stands by, because a pod on a dead node is not replaced until the node is removed.
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
      # Status 1 too: a new master and a new trainer would take a failed job up again.
      - action: FailJob
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: master
    spec:
      restartPolicy: Never
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: master
      containers:
        - name: main
          args: [shoal, master]
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
