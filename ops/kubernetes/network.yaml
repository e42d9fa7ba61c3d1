# Nothing passes but what is listed. Other namespaces are let in by their labels.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: deny-all}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nats-clients}
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [worker, archiver, controller, dashboard]}
  policyTypes: [Egress]
  egress:
    - to: [podSelector: {matchLabels: {app: nats}}]
      ports: [port: 4222]
    # To any address, as a node's own DNS cache is no pod that a selector could match.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nats}
spec:
  podSelector: {matchLabels: {app: nats}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [worker, archiver, controller, dashboard]}
        - namespaceSelector: {matchLabels: {capneg/agents: "true"}}
      ports: [port: 4222]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: redis}
spec:
  podSelector: {matchLabels: {app: redis}}
  policyTypes: [Ingress]
  ingress:
    - from: [podSelector: {matchLabels: {app: worker}}]
      ports: [port: 6379]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: worker}
spec:
  podSelector: {matchLabels: {app: worker}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [namespaceSelector: {matchLabels: {capneg/metrics: "true"}}]
      ports: [port: 9464]
  egress:
    - to: [podSelector: {matchLabels: {app: redis}}]
      ports: [port: 6379]
    - to: [namespaceSelector: {matchLabels: {capneg/metrics: "true"}}]
      ports: [port: 4318]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: controller}
spec:
  podSelector: {matchLabels: {app: controller}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [namespaceSelector: {matchLabels: {capneg/agents: "true"}}]
      ports: [port: 8443]
  egress:
    # For the keys of issuers, such as the API server, whose address differs by cluster.
    # Add its port if `kubectl get endpointslice kubernetes` shows another.
    - ports: [port: 443, port: 6443]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: dashboard}
spec:
  podSelector: {matchLabels: {app: dashboard}}
  policyTypes: [Ingress]
  ingress:
    - from: [namespaceSelector: {matchLabels: {capneg/dashboard: "true"}}]
      ports: [port: 8080]
