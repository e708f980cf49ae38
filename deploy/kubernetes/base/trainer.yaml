apiVersion: batch/v1
kind: Job
metadata:
  name: shoal-trainer
  labels:
    app.kubernetes.io/component: trainer
spec:
  # No `completions`: then this can change while the job runs, and exit status 0 ends the Job.
  parallelism: 2
  backoffLimit: 10
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # Status 70 is one trainer's trouble in a job that goes on.
      - action: Ignore
        onExitCodes: {operator: In, values: [70, 143]}
      # Status 1 may be this trainer's own crash, so it only counts toward backoffLimit.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: trainer
    spec:
      restartPolicy: Never
      containers:
        - name: main
          args: [shoal, trainer, /opt/shoal/examples/digits.py, --data, /shoal/digits]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          env:
            # Or torch would start a thread for each of the node's cores.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          # No probes: a trainer serves nothing, and the master hands on the tasks of a stalled one.
