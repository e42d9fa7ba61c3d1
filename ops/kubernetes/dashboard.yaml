apiVersion: apps/v1
kind: Deployment
metadata: {name: dashboard}
spec:
  replicas: 1
  selector: {matchLabels: {app: dashboard}}
  template:
    metadata: {labels: {app: dashboard}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      containers:
        - name: dashboard
          image: capneg
          args:
            - dashboard
            - --creds=/secrets/dashboard/operator.creds
            - --token-file=/secrets/dashboard/token
            - --listen=0.0.0.0:8080
            # Behind an ingress, this is the address that operators open.
            - --public-url=https://dashboard.capneg.svc:8080
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
          ports: [{name: https, containerPort: 8080}]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /page/style.css}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # A static file, as /healthz needs NATS and a controller, whose outage the page must show.
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /page/style.css}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: secrets, mountPath: /secrets/dashboard, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - {name: secrets, secret: {secretName: dashboard, defaultMode: 0440}}
        - {name: tls, secret: {secretName: dashboard-tls, defaultMode: 0440}}
---
apiVersion: v1
kind: Service
metadata: {name: dashboard}
spec:
  selector: {app: dashboard}
  # Operators need the page most while it has an outage to show.
  publishNotReadyAddresses: true
  ports: [{name: https, port: 8080, targetPort: https}]
