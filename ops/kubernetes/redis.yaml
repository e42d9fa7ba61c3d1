# It has no volume, and may evict anything: all that it holds can be rebuilt.
apiVersion: apps/v1
kind: Deployment
metadata: {name: redis}
spec:
  replicas: 1
  # Two at once would each have a part of the rate limits and of who is present.
  strategy: {type: Recreate}
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      containers:
        - name: redis
          image: redis:8.12.0-alpine
          command: [redis-server, /secrets/redis/redis.conf]
          args: [
            --bind, 0.0.0.0, --port, "0", --tls-port, "6379", --tls-auth-clients, "no",
            --tls-cert-file, /secrets/tls/tls.crt, --tls-key-file, /secrets/tls/tls.key,
            --save, "", --maxmemory, 512mb, --maxmemory-policy, allkeys-lru,
          ]
          ports: [{name: redis, containerPort: 6379}]
          resources:
            requests: {cpu: 100m, memory: 768Mi}
            limits: {memory: 768Mi}
          # The password is read each time, so a new one in the Secret has Redis restarted.
          startupProbe: &ping
            exec:
              command:
                - sh
                - -c
                - >-
                  REDISCLI_AUTH=`cat /secrets/redis/password`
                  redis-cli --tls --insecure -p 6379 ping | grep -qx PONG
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe: *ping
          readinessProbe: *ping
          volumeMounts:
            - {name: secrets, mountPath: /secrets/redis, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - {name: secrets, secret: {secretName: redis, defaultMode: 0440}}
        - {name: tls, secret: {secretName: redis-tls, defaultMode: 0440}}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {app: redis}
  ports: [{name: redis, port: 6379, targetPort: redis}]
