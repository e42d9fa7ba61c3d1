apiVersion: v1
kind: ServiceAccount
metadata: {name: controller}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: controller}
spec:
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app: controller}}
  template:
    metadata: {labels: {app: controller}}
    spec:
      # Its token fetches the cluster's public keys, which every service account may. It has no role.
      serviceAccountName: controller
      automountServiceAccountToken: true
      terminationGracePeriodSeconds: 20
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: controller}}
      containers:
        - name: controller
          image: capneg
          args:
            - controller
            - --creds=/secrets/controller/controller.creds
            - --policy=/etc/capneg/policy/policy.yaml
            - --listen=0.0.0.0:8443
            - --public-url=https://join.capneg.svc:8443
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
          ports: [{name: join, containerPort: 8443}]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 512Mi}
          # Joins still arrive until every node has heard that the pod is ending.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          startupProbe:
            httpGet: {scheme: HTTPS, port: join, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {scheme: HTTPS, port: join, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {scheme: HTTPS, port: join, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: secrets, mountPath: /secrets/controller, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            - {name: policy, mountPath: /etc/capneg/policy, readOnly: true}
      volumes:
        - {name: secrets, secret: {secretName: controller, defaultMode: 0440}}
        - {name: tls, secret: {secretName: join-tls, defaultMode: 0440}}
        - {name: policy, configMap: {name: policy}}
---
apiVersion: v1
kind: Service
metadata: {name: join}
spec:
  selector: {app: controller}
  ports: [{name: https, port: 8443, targetPort: join}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: controller}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: controller}
  minReplicas: 2
  maxReplicas: 4
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 80}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: controller}
spec:
  selector: {matchLabels: {app: controller}}
  maxUnavailable: 1
  # While NATS is down none is ready, and that must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
