# Every pod that runs `shoal`: the settings, the token and the shared volume.
apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    spec:
      # Keep this above SHOAL_GRACE_PERIOD, for which a leaving shard waits for its checkpoint.
      terminationGracePeriodSeconds: 40
      containers:
        - name: main
          terminationMessagePolicy: FallbackToLogsOnError
          envFrom:
            - configMapRef:
                name: shoal-settings
          volumeMounts:
            - {name: shared, mountPath: /shoal}
            - {name: token, mountPath: /etc/shoal/token, readOnly: true}
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: shoal-shared
        - name: token
          secret:
            secretName: shoal-token
            defaultMode: 0440
