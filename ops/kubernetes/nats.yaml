# One server, so it has no disruption budget: that could only stop its node from being drained.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: nats}
spec:
  serviceName: nats
  # Or `rollout restart` would wait for ever on a pod that is not ready.
  podManagementPolicy: Parallel
  replicas: 1
  selector: {matchLabels: {app: nats}}
  template:
    metadata: {labels: {app: nats}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: nats
          image: nats:2.15.3-alpine
          command: [nats-server, --config, /etc/nats/nats.conf]
          env: [{name: GOMEMLIMIT, value: 1600MiB}]
          ports: [{name: nats, containerPort: 4222}]
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          # The monitoring port shows every connection and has no password, so it is on loopback.
          # Loading the streams after a crash may take minutes.
          startupProbe:
            exec: {command: [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          # After a failed write, as on a full disk, NATS refuses a stream's writes until a restart.
          livenessProbe:
            exec: {command: [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 5
          # Calls between agents need no stream.
          readinessProbe:
            exec:
              command:
                [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz?js-server-only=true"]
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
            - {name: secrets, mountPath: /secrets/nats, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            # JetStream, and the accounts that the controller pushes.
            - {name: data, mountPath: /var/lib/nats}
      volumes:
        - {name: config, configMap: {name: nats}}
        - {name: secrets, secret: {secretName: nats, defaultMode: 0440}}
        - {name: tls, secret: {secretName: nats-tls, defaultMode: 0440}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: nats}
spec:
  selector: {app: nats}
  ports: [{name: nats, port: 4222, targetPort: nats}]
