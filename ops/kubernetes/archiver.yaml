apiVersion: apps/v1
kind: StatefulSet
metadata: {name: archiver}
spec:
  serviceName: archiver
  # Or `rollout restart` would wait for ever on a pod that is not ready.
  podManagementPolicy: Parallel
  # A second would have a volume of its own, and archivers must share one archive.
  replicas: 1
  selector: {matchLabels: {app: archiver}}
  template:
    metadata: {labels: {app: archiver}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      containers:
        - name: archiver
          image: capneg
          args:
            - archiver
            - --creds=/secrets/archiver/archiver.creds
            # Not the volume's top, where lost+found is.
            - --archive=/var/lib/capneg/archive
            - --health-port=9465
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          startupProbe:
            exec: {command: [python, -IS, /usr/local/lib/probe.py, "127.0.0.1:9465", /healthz]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec: {command: [python, -IS, /usr/local/lib/probe.py, "127.0.0.1:9465", /healthz]}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            exec: {command: [python, -IS, /usr/local/lib/probe.py, "127.0.0.1:9465", /readyz]}
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: secrets, mountPath: /secrets/archiver, readOnly: true}
            - {name: archive, mountPath: /var/lib/capneg}
      volumes:
        - {name: secrets, secret: {secretName: archiver, defaultMode: 0440}}
  volumeClaimTemplates:
    - metadata: {name: archive}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 50Gi}}
