# An idle pod for `shoal status`, `scale`, `stop` and `clean`, and for `kubectl cp`. It outlasts
# the roles, which leave nothing to exec into once the job has ended.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shoal-console
  labels:
    app.kubernetes.io/component: console
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shoal
      app.kubernetes.io/component: console
  template:
    metadata:
      labels:
        app.kubernetes.io/component: console
    spec:
      containers:
        - name: main
          args: [sleep, infinity]
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 1Gi}
