apiVersion: v1
kind: ServiceAccount
metadata: {name: planner}
---
# Asks coder for a grant, and prints it.
apiVersion: batch/v1
kind: Job
metadata: {name: planner}
spec:
  template:
    metadata: {labels: {app: planner}}
    spec:
      restartPolicy: OnFailure
      serviceAccountName: planner
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: planner
          image: capneg
          args: [request, coder, /etc/agent/request.yaml]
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
