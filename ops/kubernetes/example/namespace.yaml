apiVersion: v1
kind: Namespace
metadata:
  name: team-a
  labels:
    # capneg's network policies let this namespace reach NATS and the join route.
    capneg/agents: "true"
    pod-security.kubernetes.io/enforce: restricted
