apiVersion: batch/v1
kind: Job
metadata:
  name: shoal-pserver
  labels:
    app.kubernetes.io/component: pserver
spec:
  # No `completions`: then this can change while the job runs, and exit status 0 ends the Job.
  # One stands by, because a pod on a dead node is not replaced until the node is removed.
  parallelism: 3
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: pserver
    spec:
      restartPolicy: Never
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: pserver
      containers:
        - name: main
          args: [shoal, pserver]
          env:
            - {name: SHOAL_TCP_PORT, value: "7071"}
          ports:
            - {name: tcp-lane, containerPort: 7071}
          resources:
            # A shard reads this limit, and checkpoints before its tables outgrow it.
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
