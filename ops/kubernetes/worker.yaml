apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app: worker}}
  template:
    metadata:
      labels: {app: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      # A worker gives the messages in hand 10 s.
      terminationGracePeriodSeconds: 20
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: worker}}
      containers:
        - name: worker
          image: capneg
          args: [worker, --creds=/secrets/worker/worker.creds, --http=0.0.0.0:9464]
          ports: [{name: metrics, containerPort: 9464}]
          # A worker uses about one core at most, so the autoscaler's target must lie below that.
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 512Mi}
          startupProbe:
            httpGet: {port: metrics, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # It also fails while NATS is away. Workers should outlast a restart of NATS, as they
          # notice what it has lost.
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 30
          readinessProbe:
            httpGet: {port: metrics, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            # With no subPath, which would hide a rotated key from a running worker.
            - {name: secrets, mountPath: /secrets/worker, readOnly: true}
            - {name: ca, mountPath: /etc/capneg/ca, readOnly: true}
      volumes:
        - {name: secrets, secret: {secretName: worker, defaultMode: 0440}}
        - {name: ca, configMap: {name: capneg-ca}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: worker}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 80}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: worker}
spec:
  selector: {matchLabels: {app: worker}}
  maxUnavailable: 1
  # While NATS is down none is ready, and that must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
