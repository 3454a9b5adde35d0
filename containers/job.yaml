# Reports on one node. The pod's log is the JSON report, which `cpudoctor compare` reads.
apiVersion: batch/v1
kind: Job
metadata:
  name: cpudoctor
  labels:
    app.kubernetes.io/name: cpudoctor
spec:
  # A `fail` finding ends the pod with status 1; another try would find the same.
  backoffLimit: 0
  activeDeadlineSeconds: 600
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cpudoctor
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: cpudoctor
          # Push the image to your registry, and name it here.
          image: cpudoctor
          imagePullPolicy: IfNotPresent
          args: [check, --json, --timeout, "120"]
          # Without a CPU limit the report shows the node. Copy your job's resources and env
          # here to see what that job gets.
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 1Gi
