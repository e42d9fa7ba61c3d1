apiVersion: v1
kind: ServiceAccount
metadata: {name: coder}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coder}
spec:
  replicas: 2
  selector: {matchLabels: {app: coder}}
  template:
    metadata: {labels: {app: coder}}
    spec:
      serviceAccountName: coder
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coder
          image: capneg
          args: [advertise, /etc/agent/descriptor.yaml]
          # `capneg.connect()` in a program of your own reads the same three.
          env:
            - {name: CAPNEG_JOIN, value: "https://join.capneg.svc:8443"}
            - {name: CAPNEG_TOKEN_FILE, value: /var/run/capneg/token}
            - {name: CAPNEG_JOIN_CA, value: /var/run/capneg/ca.crt}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: identity, mountPath: /var/run/capneg, readOnly: true}
            - {name: documents, mountPath: /etc/agent, readOnly: true}
      volumes:
        - name: identity
          projected:
            defaultMode: 0440
            sources:
              - serviceAccountToken: {path: token, audience: capneg, expirationSeconds: 3600}
              - configMap: {name: capneg-ca}
        - {name: documents, configMap: {name: documents}}
